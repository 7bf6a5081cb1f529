"""The kinds of fault. Each one's name, wording, example and fix stand here, and docs/kinds.md is made from them."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    title: str
    example: str
    fix: str
    """`{x}` is the operand as the user wrote it, `{eps}` a small constant that survives in its dtype."""
    subject: str = "the operand"
    trouble: str = ""
    """What is wrong with the subject's range, to follow "the operand is in [0, 1]: "."""
    raises: bool = False
    """PyTorch stops with an error, so the fault counts wherever the value would have gone."""
    magnitude: bool = False
    """The fault needs extreme values rather than a point outside the op's domain."""

    @property
    def general_fix(self) -> str:
        return self.fix.format(x="x", eps="eps", limit=79, wider="float32")


KINDS: dict[str, Kind] = {}


def _define(kind: Kind) -> Kind:
    KINDS[kind.name] = kind
    return kind


LOG_DOMAIN = _define(
    Kind(
        "log-domain",
        "log of zero or of a negative number",
        example="torch.log(x.relu())",
        fix="take the log of {x}.clamp_min({eps})",
        trouble="log is -inf at 0 and NaN below",
    )
)
ZERO_DENOMINATOR = _define(
    Kind(
        "zero-denominator",
        "division by zero",
        example="x / x.sum()",
        fix="divide by {x}.clamp_min({eps})",
        subject="the denominator",
        trouble="it can be exactly 0",
    )
)
NEGATIVE_ROOT = _define(
    Kind(
        "negative-root",
        "root or fractional power of a negative number",
        example="(1 - cosine**2).sqrt()",
        fix="use {x}.clamp_min({eps}) as the operand",
        trouble="the result is NaN below 0",
    )
)
INFINITE_GRADIENT = _define(
    Kind(
        "infinite-gradient",
        "infinite gradient",
        example="x.pow(2).sum().sqrt()",
        fix="use {x}.clamp_min({eps}) as the operand",
        trouble="at some of those values the slope is infinite in {dtype}",
    )
)
INVERSE_DOMAIN = _define(
    Kind(
        "inverse-domain",
        "acos or its kin outside its domain",
        example="torch.acos(cosine)",
        fix="use {x}.clamp(-1 + {eps}, 1 - {eps}) as the operand",
        trouble="the function is not finite on all of it",
    )
)
SPECIAL_DOMAIN = _define(
    Kind(
        "special-domain",
        "lgamma or its kin at a pole",
        example="torch.lgamma(F.softplus(raw))",
        fix="keep the operand inside the function's domain, as {x}.clamp_min({eps}) does for the gamma family",
        trouble="the function is not finite on all of it",
    )
)
EXP_OVERFLOW = _define(
    Kind(
        "exp-overflow",
        "exponential overflows",
        example="score.exp() / score.exp().sum()",
        fix="use {x}.clamp(max={limit}) as the exponent, or a stable form: softmax, logsumexp, softplus",
        subject="the exponent",
        trouble="the result can pass {largest}",
    )
)
OVERFLOW = _define(
    Kind(
        "overflow",
        "result too large for its dtype",
        example="pixels.half().sum()",
        fix="compute this line in {wider}, or scale its operands down",
        subject="the exact result",
        trouble="{dtype} ends at {largest}",
        magnitude=True,
    )
)
CONSTANT_OVERFLOW = _define(
    Kind(
        "constant-overflow",
        "a constant is too large for its dtype",
        example="score.half() + padding.half() * -1e9",
        fix="write torch.finfo(x.dtype).min, or a constant that fits, such as -1e4",
        subject="the exact result",
        trouble="{dtype} ends at {largest}",
    )
)
INF_MINUS_INF = _define(
    Kind(
        "inf-minus-inf",
        "infinities cancel to NaN",
        example="masked - masked.amax(-1, keepdim=True)",
        fix="mask with torch.finfo(dtype).min instead of an infinity, or apply the mask after this op",
        trouble="inf - inf, inf / inf and sin(inf) are NaN",
    )
)
ZERO_TIMES_INF = _define(
    Kind(
        "zero-times-inf",
        "zero times infinity",
        example="log_prob.exp() * log_prob  # with -inf in log_prob",
        fix="clamp the infinite factor before the product: .clamp(min=torch.finfo(dtype).min)",
        subject="one factor",
        trouble="the other can be 0",
    )
)
MASKED_SOFTMAX = _define(
    Kind(
        "masked-softmax",
        "softmax of a row that is all -inf",
        example="score.masked_fill(padding, -inf).softmax(-1)",
        fix="keep one position of each row unmasked, or mask with torch.finfo(dtype).min instead of -inf",
        trouble="nothing keeps a whole row from being -inf",
    )
)
BCE_DOMAIN = _define(
    Kind(
        "bce-domain",
        "binary cross-entropy outside [0, 1]",
        example="F.binary_cross_entropy(logit, label)",
        fix="pass raw scores to BCEWithLogitsLoss or F.binary_cross_entropy_with_logits; keep labels in [0, 1]",
        subject="an argument",
        trouble="both must lie in [0, 1]",
        raises=True,
    )
)
BCE_SWAPPED = _define(
    Kind(
        "bce-swapped",
        "binary cross-entropy with swapped arguments",
        example="F.binary_cross_entropy(label, guess)",
        fix="pass (prediction, label) in that order, to BCEWithLogitsLoss if the prediction is a raw score; "
        "detach a target that is meant to come from a model",
        subject="the first argument",
        trouble="the second needs a gradient, which is infinite where the first is 0 or 1",
    )
)
ZERO_VARIANCE = _define(
    Kind(
        "zero-variance",
        "normalisation of values with no variance",
        example="24 x nn.InstanceNorm3d(4) on a blank scan",
        fix="drop blank samples and dead channels, give the norm layers a larger eps, and run them in float32",
        subject="the variance",
        trouble="at 0 each norm layer multiplies the gradient by 1/sqrt(eps)",
    )
)
EMPTY_MEAN = _define(
    Kind(
        "empty-mean",
        "mean or variance of too few elements",
        example="F.cross_entropy(logits, labels)  # every label ignored",
        fix='use reduction="sum" or .sum(), and divide by the count clamped to at least 1',
        subject="the count",
        trouble="an average over nothing is 0/0",
    )
)
FAILED_CHECK = _define(
    Kind(
        "failed-check",
        "one of PyTorch's domain checks fails",
        example="Normal(mean, scale.relu())",
        fix="clamp the argument into the range that the op requires, with a margin of {eps}",
        subject="the checked value",
        trouble="PyTorch raises on part of it",
        raises=True,
    )
)
SINGULAR_MATRIX = _define(
    Kind(
        "singular-matrix",
        "a matrix that can be singular",
        example="torch.linalg.cholesky(x.T @ x)",
        fix="add a multiple of the identity that outweighs rounding, and bound the entries or work in float64",
        subject="each entry",
        trouble="nothing keeps the matrix from being singular, rounding included",
        raises=True,
    )
)
NO_ALIGNMENT = _define(
    Kind(
        "no-alignment",
        "CTC with too few frames for its transcript",
        example="F.ctc_loss(log_probs, labels, frames, lengths)",
        fix="pass zero_infinity=True, or drop clips with fewer frames than labels and repeated labels",
        subject="the number of frames",
        trouble="a transcript needs one for each label, and one more between equal labels",
    )
)
CONSTANT = _define(
    Kind(
        "non-finite-constant",
        "a written Inf or NaN escapes",
        example="F.cross_entropy(logits.masked_fill(illegal, -inf), move)",
        fix="write torch.finfo(dtype).min or another finite value instead",
        subject="the constant",
        trouble="nothing removes it",
    )
)
ARRIVED = _define(
    Kind(
        "non-finite-input",
        "Inf or NaN arrives from outside",
        example="a batch or a checkpoint that already holds NaN",
        fix="look at the code that made it: the data pipeline, the checkpoint or the last optimizer step",
    )
)
UPDATE = _define(
    Kind(
        "non-finite-update",
        "a weight becomes Inf or NaN",
        example="torch.optim.Adam(model.half().parameters()).step()",
        fix="check the optimizer's settings, above all lr and eps, and then load a checkpoint",
    )
)
INPLACE_WRITE = _define(
    Kind(
        "inplace-write",
        "a tensor that backward needs was changed in place",
        example="loss = model(x); optimizer.step(); loss.backward()",
        fix="move the write after backward(), or write to a clone",
    )
)
UNEXPLAINED = _define(
    Kind(
        "non-finite-result",
        "Inf or NaN from finite operands",
        example="a custom op that has no rule",
        fix="check the operands against the domain that the op documents",
    )
)

_UNCHECKED = (
    Kind(
        "unchecked-op",
        "an op that fxnan has no rule for",
        example="torch.ops.mylib.my_kernel(x)",
        fix="say what the op does, with fxnan.register_rule",
    ),
    Kind(
        "unchecked-value",
        "a tensor's values decide what runs",
        example="if x.sum() > 0: ...",
        fix="audit another example that takes the other path",
    ),
)
AUDIT_KINDS = KINDS | {kind.name: kind for kind in _UNCHECKED}
"""An audit also has a kind for each sort of unchecked place."""
