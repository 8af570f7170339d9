"""Outside backends: registered by a call, or found through an entry point."""

import pytest

from moekit import MoEError, explain
from moekit.backends import Backend, register_backend, selector
from moekit.backends.reference import ReferenceBackend
from tests.integrations.installed import write_metadata, write_moekit_metadata
from tests.support import build, random_routing, random_rows, random_weights


class Sevens(ReferenceBackend):
    name = "sevens"

    def run(self, x, routing):
        return x.new_full(x.shape, 7)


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
        write_metadata(tmp_path, module, {"moekit.backends": {name: f"{module}:Sevens"}})
        monkeypatch.syspath_prepend(tmp_path)

    return install


SOURCE = "from tests.backends.test_registration import Sevens"


def transposed_weights():
    """The CPU backend declines `batch_invariant` for these."""
    return {name: weight.mT for name, weight in random_weights().items()}


def runs_sevens(backend, **keywords):
    output = build(backend, transposed_weights(), **keywords)(
        random_rows(2), random_routing(2, 4, 2)
    )
    return bool((output == 7).all())


@pytest.mark.parametrize("installed", [False, True])
def test_an_outside_backend_runs_by_name_and_where_the_fast_ones_decline(installed, install):
    install("sevens", SOURCE) if installed else register_backend(Sevens)
    assert not runs_sevens("auto")
    assert runs_sevens("auto", batch_invariant=True)
    assert runs_sevens("sevens")


def test_a_preferred_backend_is_asked_first():
    assert register_backend(Sevens) is register_backend(Sevens, preferred=True) is Sevens
    assert runs_sevens("auto")


def test_a_misspelt_name_is_matched_against_installed_ones(install):
    install("sevens", SOURCE)
    with pytest.raises(MoEError, match="did you mean 'sevens'"):
        build("seven", random_weights())


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("sevens", "raise OSError('no libcuda')", "does not load from .*no libcuda"),
        ("sevens", "Sevens = 7", "expected a subclass of Backend"),
        ("eights", SOURCE, "is named 'sevens'; expected its entry point's 'eights'"),
    ],
    ids=["import", "type", "name"],
)
def test_a_broken_package_fails_only_those_who_name_it(install, name, source, reason):
    install(name, source)
    assert f"{name} declined" in explain(build("auto", transposed_weights(), batch_invariant=True))
    with pytest.raises(MoEError, match=reason):
        runs_sevens(name)


def test_deep_gemm_is_found_through_moekits_own_entry_point(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write_moekit_metadata(tmp_path))
    with pytest.raises(MoEError, match=r"'deep_gemm' cannot run .* fp8-block weights"):
        runs_sevens("deep_gemm")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (object, "expected a subclass of Backend"),
        (Backend, "lacks declines, routes, run, workspace_bytes"),
        (type("Mine", (Sevens,), {"name": None}), "Mine.name is a NoneType"),
        (type("Mine", (Sevens,), {"name": "triton"}), "'triton' is taken"),
        (type("Mine", (Sevens,), {"name": "auto"}), "'auto' is taken"),
    ],
)
def test_a_bad_registration_is_refused(backend, reason):
    with pytest.raises(MoEError, match=reason):
        register_backend(backend)
