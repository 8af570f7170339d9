"""`experts_implementation="moekit"` against transformers' eager forward."""

import copy
import gc
import logging
import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.nn import functional
from transformers.integrations.moe import use_experts_implementation

import moekit
from moekit import MoEError, Options
from tests.checkpoints import tiny
from tests.integrations.models import FAMILIES, experts_of, tiny_model
from tests.support import random_routing, random_rows, relative_error

pytestmark = pytest.mark.filterwarnings("error:moekit leaves")


@pytest.fixture(autouse=True)
def _registered():
    moekit.register_with_transformers()


def inputs(dtype=torch.float32, holes=0.0):
    routing = random_routing(9, 4, 2, holes=holes)
    return random_rows(9, 64, dtype=dtype), routing.ids.long(), routing.weights


@torch.no_grad()
def under(implementation, module, *arguments):
    module.config._experts_implementation = implementation
    return module(*arguments)


def error(module, *arguments):
    arguments = arguments or inputs()
    return relative_error(under("moekit", module, *arguments), under("eager", module, *arguments))


def borrowed(module):
    return module.moekit._kept[1][0]


@pytest.fixture
def module():
    return experts_of(tiny_model("mixtral"))[0]


def test_explain_knows_the_implementation_before_any_call():
    assert "backend: cpu" in moekit.explain(tiny_model("mixtral", implementation="moekit"))
    with pytest.raises(MoEError, match="no moekit layer"):
        moekit.explain(tiny_model("mixtral"))


def test_a_model_that_has_run_on_the_implementation_can_be_patched():
    for family in ("mixtral", "qwen2_moe"):
        model = tiny_model(family, implementation="moekit")
        expected = tiny.logits(model)
        assert relative_error(tiny.logits(moekit.patch(model)), expected) < 1e-5
        assert "routed by the host" not in moekit.explain(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_matches_eager_on_its_own_weights(family):
    model = tiny_model(family)
    expected, keys = tiny.logits(model), list(model.state_dict())
    model.set_experts_implementation("moekit")
    assert relative_error(tiny.logits(model), expected) < 1e-5
    assert list(model.state_dict()) == keys
    assert experts_of(model)
    for module in experts_of(model):
        own = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}
        assert {one.untyped_storage().data_ptr() for one in borrowed(module).buffers()} == own


def test_a_model_loads_generates_and_saves(tmp_path):
    model, prompt = tiny_model("qwen3_moe"), torch.tensor([[5, 6, 7]])
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded = load(tiny.saved(model, tmp_path / "first"), experts_implementation="moekit")
    expected = model.generate(prompt, max_new_tokens=4)
    assert torch.equal(loaded.generate(prompt, max_new_tokens=4), expected)
    assert borrowed(experts_of(loaded)[0])
    again = load(tiny.saved(loaded, tmp_path / "second"), experts_implementation="eager")
    assert torch.equal(tiny.logits(again), tiny.logits(model))


def test_gate_and_up_are_not_swapped(module):
    with torch.no_grad():
        module.gate_up_proj.zero_()[:, [0, 32], 0] = torch.tensor([1.0, 2.0])
        module.down_proj.fill_(1)
    found = under("moekit", module, torch.ones(1, 64), torch.tensor([[0]]), torch.ones(1, 1))
    assert found[0, 0].item() == pytest.approx(1.4621, abs=1e-4)


def test_a_clamp_that_only_the_gate_function_knows_is_kept():
    module = experts_of(tiny_model("deepseek_v4", swiglu_limit=10.0))[0]
    with torch.no_grad():
        module.gate_up_proj.zero_()[:, [0, 32], 0] = 20
        module.down_proj.fill_(1)
    found = under("moekit", module, torch.ones(1, 64), torch.tensor([[0]]), torch.ones(1, 1))
    assert found[0, 0].item() == pytest.approx(99.995, abs=1e-3)


def test_another_ranks_slots_add_nothing(module):
    x, ids, weights = inputs(holes=0.4)
    holes = (ids < 0) | (ids == 4)
    expected = under("eager", module, x, ids.masked_fill(holes, 0), weights.nan_to_num())
    assert relative_error(under("moekit", module, x, ids, weights), expected) < 1e-5


def test_no_tokens(module):
    assert under("moekit", module, *(one[:0] for one in inputs())).shape == (0, 64)


def test_bf16_experts_take_fp32_weights_and_autocast(module):
    assert error(module.bfloat16(), *inputs(torch.bfloat16)) < 1e-2
    with torch.autocast("cpu", torch.bfloat16):
        assert error(module) < 1e-2
        assert under("moekit", module, *inputs()).dtype == torch.float32


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.down_proj.data.neg_(),
        lambda module: setattr(module.down_proj, "data", -module.down_proj.data),
        lambda module: setattr(module, "down_proj", torch.nn.Parameter(-module.down_proj)),
    ],
    ids=["in place", "new data", "new parameter"],
)
def test_new_weights_are_followed(module, change):
    with torch.inference_mode():
        error(module)
    change(module)
    assert error(module) < 1e-5


def test_a_copy_runs_on_its_own_weights(module):
    error(module)
    twin = copy.deepcopy(module)
    twin.down_proj.data.neg_()
    assert error(twin) < 1e-5


def test_a_move_frees_the_old_weights(module):
    error(module)
    storage = weakref.ref(module.down_proj.untyped_storage())
    module.bfloat16()
    gc.collect()
    assert storage() is None


def test_offloaded_weights_are_not_held(module):
    module._hf_hook = SimpleNamespace(offload=True)
    assert error(module) < 1e-5
    assert module.moekit._kept is None


def test_backward_raises_even_if_only_the_experts_need_gradients(module):
    module.config._experts_implementation = "moekit"
    with pytest.raises(MoEError, match="no backward pass"):
        module(*inputs()).sum().backward()


@torch.no_grad()
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_it_compiles_whole_after_one_call_and_follows_new_weights(family):
    module = experts_of(tiny_model(family))[0]
    error(module)
    traced = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 5):
        arguments = [one[:tokens] for one in inputs()]
        module.down_proj.data = -module.down_proj.data
        expected = under("eager", module, *arguments)
        module.config._experts_implementation = "moekit"
        assert relative_error(traced(*arguments), expected) < 1e-5
    torch.compiler.reset()


def test_it_compiles_in_pieces_before_any_call(module):
    arguments = inputs()
    expected = under("eager", module, *arguments)
    traced = torch.compile(module, backend="aot_eager")
    assert relative_error(under("moekit", traced, *arguments), expected) < 1e-5
    torch.compiler.reset()


@use_experts_implementation
class Custom(torch.nn.Module):
    """Experts with any gate function, and a norm of each route's output."""

    def __init__(self, config, gate):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 64, 64))
        self.down_proj = torch.nn.Parameter(torch.randn(4, 64, 32))
        self.gains, self.gate = torch.randn(4, 64), gate

    def _apply_gate(self, gate_up):
        return self.gate(*gate_up.chunk(2, -1))

    def _apply_post_expert_norm(self, rows, ids):
        return functional.rms_norm(rows, [64]) * self.gains[ids] + 1

    def forward(self, x, ids, weights):
        first = (self.gate_up_proj[ids] @ x[:, None, :, None])[..., 0]
        rows = (self.down_proj[ids] @ self._apply_gate(first)[..., None])[..., 0]
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, ids)
        return (rows * weights[..., None]).sum(1)


def test_an_unknown_gate_keeps_its_own_forward_and_says_so():
    module = Custom(SimpleNamespace(), lambda gate, up: gate.sin() * up)
    with pytest.warns(UserWarning, match="moekit leaves Custom to its own.*gate function"):
        assert error(module) == 0
    assert error(module) == 0


def test_a_norm_after_each_expert_is_applied_and_not_to_holes():
    module = Custom(SimpleNamespace(), lambda gate, up: functional.silu(gate) * up)
    module.has_post_expert_norm = True
    x, ids, weights = inputs(holes=0.3)
    expected = under("eager", module, x, ids.clamp(0, 3), weights.nan_to_num())
    assert relative_error(under("moekit", module, x, ids, weights), expected) < 1e-5


def test_a_second_name_has_its_own_options(module, caplog):
    moekit.register_with_transformers(name="exact", options=Options(backend="reference"))
    with caplog.at_level(logging.INFO, "moekit"):
        for name in ("moekit", "exact", "exact"):
            under(name, module, *inputs())
    assert ["backend: reference" in message for message in caplog.messages] == [False, True]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"name": "grouped_mm"}, "transformers already has"),
        ({"name": "eager"}, "transformers already has"),
        ({"options": "cpu"}, "options is a str"),
        ({"options": Options(backend="tritn")}, "did you mean 'triton'"),
    ],
)
def test_bad_arguments_are_refused(keywords, message):
    with pytest.raises(MoEError, match=message):
        moekit.register_with_transformers(**keywords)
