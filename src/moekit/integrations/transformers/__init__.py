"""moekit as one of transformers' implementations of experts."""

import functools

from moekit.backends.selector import require_known
from moekit.errors import MoEError, require_instance
from moekit.explanation import HOST_REPORTS
from moekit.integrations.transformers.forward import experts_forward, report_on
from moekit.options import Options


def register_with_transformers(*, name: str = "moekit", options: Options = Options()) -> None:
    """Make `experts_implementation=name` available, for plain and FP8 models.

    Call it before loading a model. Registering a name again replaces its options.
    """
    require_instance("name", name, str)
    require_instance("options", options, Options)
    require_known(options.backend)
    try:
        from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
        from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
    except ImportError as error:
        raise MoEError(f"this needs transformers 5.17 or later: {error}") from error

    registries = (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS)
    present = [registry[name] for registry in registries if name in registry]
    if name == "eager" or any(getattr(one, "func", None) is not experts_forward for one in present):
        raise MoEError(f"name is {name!r}, which transformers already has; expected a new one")
    for registry in registries:
        registry.register(name, functools.partial(experts_forward, options=options))
    HOST_REPORTS.add(report_on)
