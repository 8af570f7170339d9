"""A backend that has not been run here is compared with the reference before it is trusted."""

import warnings
from unittest import mock

import pytest
import torch

from moekit import explain
from moekit.backends import selector
from moekit.backends.cpu import CpuBackend
from moekit.backends.reference import ReferenceBackend
from moekit.experts import own_weights
from moekit.routing import Routing, route
from tests.backends import transposing
from tests.support import build, random_routing, random_rows, random_weights, relative_error

FAULTS = {
    "a fifth too large": lambda output: output * 1.2,
    "NaN": lambda output: output * torch.nan,
    "zeros": torch.zeros_like,
    "the wrong shape": lambda output: output[..., :-1],
    "only in large batches": lambda output: output if len(output) < 100 else -output,
}


@pytest.fixture
def register(monkeypatch):
    """Makes a preferred backend, "outside", whose `run` passes through `change`."""

    def register(change, base=ReferenceBackend):
        def run(self, x, routing):
            return change(base.run(self, x, routing))

        backend = type("Outside", (base,), {"name": "outside", "run": run})
        monkeypatch.setitem(selector.BACKENDS, "outside", backend)
        monkeypatch.setattr(selector, "_PREFERRED", ["outside", *selector._PREFERRED])

    with warnings.catch_warnings(action="error"):
        yield register


def assert_right(experts, weights):
    x, routing = random_rows(5), random_routing(5, 4, 2)
    assert relative_error(experts(x, routing), build("reference", weights)(x, routing)) < 1e-2


def test_a_wrong_router_kernel_is_caught(register, monkeypatch):
    def uniform(scores):
        routing = route(scores)
        return Routing(routing.ids, torch.ones_like(routing.weights))

    register(lambda output: output, CpuBackend)
    monkeypatch.setattr("moekit.backends.interface.route_on_device", uniform)
    weights = random_weights()
    with pytest.warns(UserWarning, match="the outside backend is wrong here"):
        assert_right(build("outside", weights), weights)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("wanted", ["auto", "outside"])
def test_a_broken_backend_is_caught_with_one_warning(register, fault, wanted):
    register(FAULTS[fault])
    weights = random_weights()
    layers = [build(wanted, weights) for _ in range(2)]
    with pytest.warns(UserWarning, match="the outside backend is wrong here") as caught:
        for experts in layers:
            assert_right(experts, weights)
    assert len(caught) == 1
    assert "backend: cpu" in explain(layers[1])
    assert "outside declined: its first use" in explain(layers[1])


def test_a_right_backend_is_checked_once_for_like_layers_and_draws_no_shared_numbers(register):
    register(calls := mock.Mock(side_effect=lambda output: output))
    weights = random_weights()
    first, second = (build("auto", weights) for _ in range(2))
    state = torch.get_rng_state()
    assert "backend: outside" in explain(first)
    assert torch.equal(torch.get_rng_state(), state)
    checked = calls.call_count
    assert_right(second, weights)
    assert checked and calls.call_count == checked + 1


def test_weights_of_zeros_prove_nothing(register):
    register(torch.zeros_like)
    weights = random_weights()
    explain(build("auto", {name: torch.zeros_like(one) for name, one in weights.items()}))
    with pytest.warns(UserWarning, match="is wrong here"):
        assert_right(build("auto", weights), weights)


def test_the_weights_are_not_repacked_for_a_broken_backend(register):
    register(FAULTS["zeros"], transposing.Transposing)
    weights = random_weights()
    with pytest.warns(UserWarning, match="is wrong here"):
        experts = own_weights(build("outside", weights))
    assert "own layout" not in explain(experts)
    assert_right(experts, weights)


def test_the_cpu_backend_is_checked_on_another_architecture(monkeypatch):
    monkeypatch.setattr(selector.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr("moekit.backends.first_use.verdicts._WRONG", {})
    monkeypatch.setattr(CpuBackend, "run", lambda _, x, routing: torch.zeros_like(x))
    weights = random_weights()
    with pytest.warns(UserWarning, match="the cpu backend is wrong here"):
        assert_right(build("auto", weights), weights)
