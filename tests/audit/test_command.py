"""Targets, flags and exit codes."""

import importlib.util
import json
import subprocess
import sys

import pytest

from fxnan.kinds.kind import KINDS
from tests.projects import apply, write

CUSTOM = """
    @torch.library.custom_op("audited::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def build():
        return (lambda x: twice(x)), torch.rand(3)
"""


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        ("models:sound", 0, "audit passed: 1 target, 0 findings"),
        ("models.py:faulty", 1, "error[zero-denominator]"),
        ("models:warns", 1, "warning[log-domain]"),
        ("models:warns --fail-on Error", 0, "1 below that"),
        ("models:faulty --range x=0.001:1", 0, "`x` is in [0.001, 1]"),
        ("models:bare --input x=2x3", 1, "models.py:16"),
        ("models:Ratio --input x=2x3 --range x=Mask()", 0, "audit passed"),
        ("models:sound --input input=5,3 --range input=-1:1 --autocast bfloat16", 0, "bfloat16 autocast"),
        ("models:on_cuda --device CUDA --autocast float16", 0, "under CUDA's float16 autocast"),
        ("models:sound --device tpu", 2, "'tpu' is not known"),
        ("models:sound --input input=5x4", 2, "cannot run on the example (`input`: float32[5, 4])"),
        ("models:faulty --confirm --budget 60", 1, "fix, checked (--diff has it)"),
        ("models:bare", 2, "the factory gives no example"),
        ("models:fualty", 2, "did you mean `faulty`?"),
        ("models:Net", 2, "missing a required argument: 'step'"),
        ("modles:sound", 2, "no module is called `modles`"),
        ("absent.py:sound", 2, "absent.py is no file"),
        ("models.py", 2, "ended without calling backward(); to name a factory in it, write FILE.py:factory"),
        ("", 2, "nothing to audit"),
        ("models:sound --range y=0:1", 2, "ranges names 'y'"),
        ("models:sound --range input=1:0", 2, "the low end must come first"),
        ("models:sound --range 0:1", 2, "must start with the input's name"),
        ("models:sound --range input=Labls(3)", 2, "did you mean `Labels`?"),
        ("models:sound --range input=Labels(exit())", 2, "the arguments must be numbers"),
        ("models:sound --input input=2x3:flaot32", 2, "did you mean `float32`?"),
        ("models:sound --format sarfi", 2, "did you mean `sarif`?"),
        ("models:sound --jobs 0", 2, "must be a positive integer"),
        ("models:sound --budget 5", 2, "needs --confirm"),
        ("models:sound --output .", 2, "it is a folder"),
        ("models:sound --output models.py", 2, "is a source file"),
        ("models:sound --diff --format json", 2, "needs --output"),
    ],
)
def test_the_exit_code_and_the_words(audit, arguments, status, said):
    run = audit(*arguments.split())
    assert run.status == status, run
    assert said in run.out + run.err
    assert "Traceback" not in run.err


def test_a_broken_target_names_its_line_and_stops_no_other(audit):
    run = audit("models:broken", "--fail-on", "note", "models:faulty")
    assert run.status == 2
    assert "KeyError: 'no such key'\n  models.py:31\n    return {}[" in run.out
    assert "error[zero-denominator]" in run.out


def test_a_crash_or_a_print_stays_in_its_process_and_the_order_stays(fxnan_cli, project):
    write(project / "dies.py", "import os\nprint('\\033[1mgoodbye', flush=True)\nos._exit(0)")
    run = fxnan_cli("audit", "models:faulty", "dies:build", "--jobs", "2", "--format", "json")
    first, second = json.loads(run.out)["targets"]
    assert run.status == 2
    assert first["report"]["findings"][0]["line"] == 16
    assert second["error"] == "its process ended early, with status 0"
    assert "dies:build| goodbye" in run.err


def test_a_file_of_a_package_keeps_its_relative_imports_and_a_dict_its_keys(audit, project):
    write(project / "lib/pack/__init__.py", "")
    write(project / "lib/pack/ops.py", "def root(x):\n    return x.sqrt()")
    factories = "def good():\n    return root, torch.randn(3).abs()\ndef bad():\n    return {'model': root, 'range': 1}"
    write(project / "lib/pack/main.py", f"from .ops import root\n{factories}")
    assert "lib/pack/ops.py:6" in audit("lib/pack/main.py:good", "--range", "x=-1:9").out
    assert "did you mean `ranges`?" in audit("lib/pack/main.py:bad").out


def test_an_op_of_torchs_own_modules_is_shown_at_the_factory(audit, project):
    write(project / "plain.py", "def build():\n    return nn.LayerNorm(3, eps=0), torch.rand(2, 3)")
    assert "::error file=plain.py,line=5," in audit("plain:build", "--format", "github").out


def test_an_unchecked_op_never_passes_silently(audit, project):
    write(project / "custom.py", CUSTOM)
    assert audit("custom:build").status == 1
    for form in ("text", "json", "sarif", "github", "html"):
        run = audit("custom:build", "--fail-on", "error", "--format", form)
        assert run.status == 0
        assert "no rule" in run.out
    assert "1 place unchecked" in audit("custom:build", "--ignore-file", "custom.py").out


def test_the_diff_of_targets_that_share_a_line_applies_once(audit, project):
    targets = "models:faulty", "models:bare", "--input", "x=2x3", "--range", "x=0:1"
    assert audit(*targets, "--diff", "--ignore-file", "models.py").out == ""
    run = audit(*targets, "--diff")
    assert (run.status, run.out.count("\n+ ")) == (1, 1)
    apply(run.out, project)
    assert audit(*targets).status == 0


@pytest.mark.parametrize("kind", KINDS.values(), ids=lambda kind: kind.name)
def test_explain(fxnan_cli, kind):
    said = fxnan_cli("explain", kind.name.upper()).out
    assert all(each in said for each in (kind.title, *kind.example, kind.general_fix))
    assert kind.name in fxnan_cli("explain").out


def test_the_module_is_the_command():
    done = subprocess.run([sys.executable, "-m", "fxnan", "explain", "log-domian"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean `log-domain`?" in done.stderr


TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.mark.parametrize(
    ("head", "sizes", "flags", "said"),
    [
        ("LlamaForCausalLM", {"vocab_size": 20}, ["--input", "input_ids=3x5"], "`attention_mask`"),
        ("BertForSequenceClassification", {"vocab_size": 20}, [], "`labels`"),
        ("ViTModel", {"image_size": 16, "patch_size": 8}, ["--range", "pixel_values=-1:1"], "is in [-1, 1]"),
    ],
)
def test_a_model_of_transformers_gets_an_example(audit, project, head, sizes, flags, said):
    kind = getattr(pytest.importorskip("transformers"), head)
    kind(kind.config_class(**TINY, **sizes)).save_pretrained(project / "tiny")
    run = audit("hf:tiny", *flags)
    assert run.status == 0, run
    assert f"{head} (training mode" in run.out
    assert said in run.out


def test_a_saved_adapter_is_loaded_onto_its_base(audit, project):
    peft, kind = pytest.importorskip("peft"), pytest.importorskip("transformers").LlamaForCausalLM
    kind(kind.config_class(**TINY, vocab_size=20)).save_pretrained(project / "base")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    peft.get_peft_model(kind.from_pretrained(project / "base"), settings).save_pretrained(project / "adapter")
    run = audit("hf:adapter")
    assert run.status == 0, run
    assert "PeftModelForCausalLM (training mode" in run.out and " 0 backward" not in run.out
    assert "no row of `labels` is all -100, which the loss ignores" in run.out


def test_a_diff_from_a_subfolder_says_where_patch_takes_it(audit, project, monkeypatch):
    (project / "deep").mkdir()
    monkeypatch.chdir(project / "deep")
    run = audit("../models.py:faulty", "--range", "x=0:1", "--diff")
    assert run.out.startswith("--- models.py\n") and "`patch -p0 -d ..`" in run.err
    apply(run.out, project)
    assert audit("../models.py:faulty", "--range", "x=0:1").status == 0


@pytest.mark.parametrize("hub", ["timm", "torchvision"])
def test_a_vision_model_gets_an_example_or_its_package_is_named(audit, hub):
    run = audit(f"{hub}:resnet18", f"{hub}:resnet18_", "--input", "x=2x3x32x32")
    if importlib.util.find_spec(hub) is None:
        assert f"need the package {hub}; install it" in run.out
    else:
        assert "ResNet (training mode" in run.out
        assert "did you mean `resnet18" in run.out
