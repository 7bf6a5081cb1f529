"""The kinds of fault. Each one's name, words, example, advice and search goal stand here, and nowhere else."""

from fxnan.kinds.kind import KINDS as KINDS, Domain as Domain, Kind as Kind

LOG_DOMAIN = Kind(
    "log-domain",
    "log of zero or of a negative number",
    example=("x.relu().log()", "x.relu().clamp_min(1e-6).log()"),
    fix="take the log of {x}.clamp_min({eps})",
    trouble="log is -inf at 0 and NaN below",
    need="{x} must be above 0",
    is_pole=True,
)
ZERO_DENOMINATOR = Kind(
    "zero-denominator",
    "division by zero",
    example=("x / keep.sum()", "x / keep.sum().clamp_min(1)"),
    fix="divide by {x}.clamp_min({eps})",
    subject="the denominator",
    trouble="it can be exactly 0",
    need="{x} must not be 0",
    is_pole=True,
)
NEGATIVE_ROOT = Kind(
    "negative-root",
    "root or fractional power of a negative number",
    example=("(1 - x**2).sqrt()", "(1 - x**2).clamp_min(1e-6).sqrt()"),
    fix="use {x}.clamp_min({eps}) as the operand",
    trouble="the result is NaN below 0",
    need="{x} must not be negative",
    is_pole=True,
)
INFINITE_GRADIENT = Kind(
    "infinite-gradient",
    "infinite gradient",
    example=("x.pow(2).sum().sqrt()", "x.pow(2).sum().clamp_min(1e-12).sqrt()"),
    fix="use {x}.clamp_min({eps}) as the operand",
    trouble="at some of those values the slope is infinite in {dtype}",
    need="{x} must keep clear of the point where the slope is infinite",
)
INVERSE_DOMAIN = Kind(
    "inverse-domain",
    "acos or its kin outside its domain",
    example=("x.acos()", "x.clamp(-1 + 1e-6, 1 - 1e-6).acos()"),
    fix="use {x}.clamp(-1 + {eps}, 1 - {eps}) as the operand",
    trouble="the function is not finite on all of it",
    need="{x} must lie inside the function's domain",
    is_pole=True,
)
SPECIAL_DOMAIN = Kind(
    "special-domain",
    "lgamma or its kin at a pole",
    example=("x.relu().lgamma()", "x.relu().clamp_min(1e-6).lgamma()"),
    fix="keep the operand inside the function's domain, as {x}.clamp_min({eps}) does for the gamma family",
    trouble="the function is not finite on all of it",
    need="{x} must lie inside the function's domain",
    is_pole=True,
)
EXP_OVERFLOW = Kind(
    "exp-overflow",
    "exponential overflows",
    example=("x.exp().sum(-1).log()", "x.logsumexp(-1)"),
    fix="keep {x} below {limit} by bounding what it is made from, or use a stable form: softmax, logsumexp, softplus",
    subject="the exponent",
    trouble="the result can pass {largest}",
    goal="overflow",
)
OVERFLOW = Kind(
    "overflow",
    "result too large for its dtype",
    example=("x.half().square().sum()", "x.float().square().sum()"),
    fix="compute this line in {wider}, or scale its operands down",
    subject="the exact result",
    trouble="{dtype} ends at {largest}",
    magnitude=True,
    goal="overflow",
    edit="widen",
)
CONSTANT_OVERFLOW = Kind(
    "constant-overflow",
    "a constant is too large for its dtype",
    example=("x.half() + keep.half() * -1e9", "x.half() + keep.half() * -1e4"),
    fix="write torch.finfo(x.dtype).min, or a constant that fits, such as -1e4",
    subject="the exact result",
    trouble="{dtype} ends at {largest}",
    goal="overflow",
    edit="mask",
)
INF_MINUS_INF = Kind(
    "inf-minus-inf",
    "infinities cancel to NaN",
    example=(
        "masked = x.masked_fill(~keep, -inf); (masked - masked.amax(-1, keepdim=True)).exp()",
        "masked = x.masked_fill(~keep, -1e9); (masked - masked.amax(-1, keepdim=True)).exp()",
    ),
    fix="mask with torch.finfo(dtype).min instead of an infinity, or apply the mask after this op",
    trouble="inf - inf, inf / inf and sin(inf) are NaN",
    need="a mask's infinity meets another, as in a row that is masked whole",
    edit="mask",
)
ZERO_TIMES_INF = Kind(
    "zero-times-inf",
    "zero times infinity",
    example=(
        "log_p = F.logsigmoid(x).masked_fill(~keep, -inf); log_p.exp() * log_p",
        "log_p = F.logsigmoid(x).masked_fill(~keep, -inf); log_p.exp() * log_p.clamp(min=-1e9)",
    ),
    fix="clamp the infinite factor before the product: .clamp(min=torch.finfo(dtype).min)",
    subject="one factor",
    trouble="the other can be 0",
    need="a mask's infinity meets a 0, which torch.finfo(dtype).min in its place would survive",
    edit="mask",
)
MASKED_SOFTMAX = Kind(
    "masked-softmax",
    "softmax of a row that is all -inf",
    example=("x.masked_fill(~keep, -inf).softmax(-1)", "x.masked_fill(~keep, torch.finfo(x.dtype).min).softmax(-1)"),
    fix="keep one position of each row unmasked, or mask with torch.finfo(dtype).min instead of -inf",
    trouble="nothing keeps a whole row from being -inf",
    goal="test",
    edit="mask",
)
BCE_DOMAIN = Kind(
    "bce-domain",
    "binary cross-entropy outside [0, 1]",
    example=("F.binary_cross_entropy(x, keep.float())", "F.binary_cross_entropy_with_logits(x, keep.float())"),
    fix="pass raw scores to BCEWithLogitsLoss or F.binary_cross_entropy_with_logits; keep labels in [0, 1]",
    subject="an argument",
    trouble="both must lie in [0, 1]",
    raises=True,
    need="the predictions and the labels must lie in [0, 1]",
)
BCE_SWAPPED = Kind(
    "bce-swapped",
    "binary cross-entropy with swapped arguments",
    example=(
        "F.binary_cross_entropy(keep.float(), x.sigmoid())",
        "F.binary_cross_entropy_with_logits(x, keep.float())",
    ),
    fix="pass (prediction, label) in that order, to BCEWithLogitsLoss if the prediction is a raw score; "
    "detach a target that is meant to come from a model",
    subject="the first argument",
    trouble="the second needs a gradient, which is infinite where the first is 0 or 1",
    edit="swap",
)
ZERO_VARIANCE = Kind(
    "zero-variance",
    "normalisation of values with no variance",
    example=("F.layer_norm(x, [8], eps=0)", "F.layer_norm(x, [8], eps=1e-3)"),
    fix="drop blank samples and dead channels, give the norm layers a larger eps, and run them in float32",
    subject="the variance",
    trouble="at 0 each norm layer multiplies the gradient by 1/sqrt(eps)",
    need="the values must vary, as they do not in a blank sample or a batch of one",
)
EMPTY_MEAN = Kind(
    "empty-mean",
    "mean or variance of too few elements",
    example=(
        "F.cross_entropy(x, labels)",
        'F.cross_entropy(x, labels, reduction="sum") / (labels != -100).sum().clamp_min(1)',
    ),
    fix='use reduction="sum" or .sum(), and divide by the count clamped to at least 1',
    subject="the count",
    trouble="an average over nothing is 0/0",
    need="the selection must hold enough elements",
    goal="test",
    edit="count",
)
FAILED_CHECK = Kind(
    "failed-check",
    "one of PyTorch's domain checks fails",
    example=(
        "Normal(0, x.relu(), validate_args=True).rsample()",
        "Normal(0, x.relu().clamp_min(1e-3), validate_args=True).rsample()",
    ),
    fix="clamp the argument into the range that the op requires, with a margin of {eps}",
    subject="the checked value",
    trouble="PyTorch raises on part of it",
    raises=True,
    need="the checked value must lie in the range that the op requires",
    goal="test",
)
SINGULAR_MATRIX = Kind(
    "singular-matrix",
    "a matrix that can be singular",
    example=("torch.linalg.cholesky(x @ x.T)", "y = x.tanh(); torch.linalg.cholesky(y @ y.T + torch.eye(4))"),
    fix="add a multiple of the identity that outweighs rounding, and bound the entries or work in float64",
    subject="each entry",
    trouble="nothing keeps the matrix from being singular, rounding included",
    raises=True,
    need="the matrix must not be singular, as it is with repeated or too few samples",
    goal="singular",
    edit="ridge",
)
NO_ALIGNMENT = Kind(
    "no-alignment",
    "CTC with too few frames for its transcript",
    example=(
        "F.ctc_loss(x.log_softmax(-1), torch.ones(3), [4], [3])",
        "F.ctc_loss(x.log_softmax(-1), torch.ones(3), [4], [3], zero_infinity=True)",
    ),
    fix="pass zero_infinity=True, or drop clips with fewer frames than labels and repeated labels",
    subject="the number of frames",
    trouble="a transcript needs one for each label, and one more between equal labels",
    goal="test",
    edit="zero_infinity",
)
CONSTANT = Kind(
    "non-finite-constant",
    "a written Inf or NaN escapes",
    example=("x.masked_fill(~keep, -inf).mean()", "x.masked_fill(~keep, -1e9).mean()"),
    fix="write torch.finfo(dtype).min or another finite value instead",
    subject="the constant",
    trouble="nothing removes it",
    need="a masked position reaches the result, as when a label points at one",
    goal="test",
    edit="mask",
)
ARRIVED = Kind(
    "non-finite-input",
    "Inf or NaN arrives from outside",
    example=('x + torch.load("has_nan.pt")', 'x + torch.load("has_nan.pt").nan_to_num(0, 0, 0)'),
    fix="look at the code that made it: the data pipeline, the checkpoint or the last optimizer step",
    goal="test",
    edit="none",
)
UPDATE = Kind(
    "non-finite-update",
    "a weight becomes Inf or NaN",
    example=(
        "w = x.detach().half().requires_grad_(); w.relu().sum().backward(); Adam([w]).step()",
        "w = x.detach().half().requires_grad_(); w.relu().sum().backward(); Adam([w], eps=1e-4).step()",
    ),
    fix="check the optimizer's settings, above all lr and eps, and then load a checkpoint",
    edit="none",
)
INPLACE_WRITE = Kind(
    "inplace-write",
    "a tensor that backward needs was changed in place",
    example=("y = x.sigmoid(); y.add_(1)", "y = x.sigmoid(); y.clone().add_(1)"),
    fix="move the write after backward(), or write to a clone",
    edit="none",
)
UNEXPLAINED = Kind(
    "non-finite-result",
    "Inf or NaN from finite operands",
    example=("torch.ops.mylib.log(x)", "torch.ops.mylib.log(x.clamp_min(1e-6))"),
    fix="check the operands against the domain that the op documents",
    edit="none",
)
UNCHECKED_OP = Kind(
    "unchecked-op",
    "an op that fxnan has no rule for",
    example=("torch.ops.mylib.blur(x)", 'fxnan.register_rule("mylib::blur", bounds=(0, 1)); torch.ops.mylib.blur(x)'),
    fix="say what the op does, with fxnan.register_rule",
)
UNCHECKED_VALUE = Kind(
    "unchecked-value",
    "a tensor's values decide what runs",
    example=("x if x.sum() > 0 else -x", "torch.where(x.sum() > 0, x, -x)"),
    fix="audit another example that takes the other path",
)
