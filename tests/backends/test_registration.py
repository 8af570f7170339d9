"""Outside backends: registered by a call, or found through an entry point."""

import pytest

from moekit import MoEError, explain
from moekit.backends import Backend, register_backend, selector
from moekit.backends.reference import ReferenceBackend
from moekit.experts import backend_of
from tests.integrations.installed import write_metadata, write_moekit_metadata
from tests.support import build, random_routing, random_rows, random_weights


class Outside(ReferenceBackend):
    name = "outside"


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    built_in = {name: selector.BACKENDS[name] for name in ("triton", "cpu", "reference")}
    monkeypatch.setattr(selector, "BACKENDS", built_in)
    monkeypatch.setattr(selector, "_PREFERRED", list(selector._PREFERRED))
    selector._installed.cache_clear()
    yield
    selector._installed.cache_clear()


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(name, source):
        module = f"kernels_{tmp_path.name}"
        (tmp_path / f"{module}.py").write_text(source)
        write_metadata(tmp_path, module, {"moekit.backends": {name: f"{module}:Outside"}})
        monkeypatch.syspath_prepend(tmp_path)

    return install


SOURCE = "from tests.backends.test_registration import Outside"


def transposed_weights():
    """The CPU backend declines `batch_invariant` for these."""
    return {name: weight.mT for name, weight in random_weights().items()}


def runs_outside(backend, **keywords):
    experts = build(backend, transposed_weights(), **keywords)
    experts(random_rows(2), random_routing(2, 4, 2))
    return type(backend_of(experts)) is Outside


@pytest.mark.parametrize("installed", [False, True])
def test_an_outside_backend_runs_by_name_and_where_the_fast_ones_decline(installed, install):
    install("outside", SOURCE) if installed else register_backend(Outside)
    assert not runs_outside("auto")
    assert runs_outside("auto", batch_invariant=True)
    assert runs_outside("outside")


def test_a_preferred_backend_is_asked_first():
    assert register_backend(Outside) is register_backend(Outside, preferred=True) is Outside
    assert runs_outside("auto")


def test_a_misspelt_name_is_matched_against_installed_ones(install):
    install("outside", SOURCE)
    with pytest.raises(MoEError, match="did you mean 'outside'"):
        build("outsid", random_weights())


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("outside", "raise OSError('no libcuda')", "does not load from .*no libcuda"),
        ("outside", "Outside = None", "expected a subclass of Backend"),
        ("other", SOURCE, "is named 'outside'; expected its entry point's 'other'"),
    ],
    ids=["import", "type", "name"],
)
def test_a_broken_package_fails_only_those_who_name_it(install, name, source, reason):
    install(name, source)
    assert f"{name} declined" in explain(build("auto", transposed_weights(), batch_invariant=True))
    with pytest.raises(MoEError, match=reason):
        runs_outside(name)


def test_deep_gemm_is_found_through_moekits_own_entry_point(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_moekit_metadata(tmp_path))
    with pytest.raises(MoEError, match=r"'deep_gemm' cannot run .* fp8-block weights"):
        runs_outside("deep_gemm")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (object, "expected a subclass of Backend"),
        (Backend, "lacks declines, routes, run, workspace_bytes"),
        (type("Mine", (Outside,), {"name": None}), "Mine.name is a NoneType"),
        (type("Mine", (Outside,), {"name": "triton"}), "'triton' is taken"),
        (type("Mine", (Outside,), {"name": "auto"}), "'auto' is taken"),
    ],
)
def test_a_bad_registration_is_refused(backend, reason):
    with pytest.raises(MoEError, match=reason):
        register_backend(backend)
