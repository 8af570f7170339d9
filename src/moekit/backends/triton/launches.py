"""The launches of one call: route, plan, up, down and combine."""

import collections
import functools
from collections.abc import Hashable

import torch
import triton.language as tl

from moekit.backends.interface import Description, Rows
from moekit.backends.triton.support import UNBUILDABLE, rounding
from moekit.formats.elements import E4M3
from moekit.formats.format import Format
from moekit.formats.tensors import QuantizedRows, has_tensor_scale
from moekit.formats.weights import Weight
from moekit.kernels import router
from moekit.kernels.cargo import NO_CARGO, Cargo, fits
from moekit.kernels.combine import combine
from moekit.kernels.launching import Launcher
from moekit.kernels.operands import Matrix, as_matrix, dense
from moekit.kernels.plan import Plan, Routes, Sizes
from moekit.kernels.planner import make_plan, variant
from moekit.kernels.portable import portable_gemm
from moekit.kernels.projection import Projection
from moekit.kernels.quantize import quantize_rows, rounded_rows, rounding_of
from moekit.kernels.tile import Tile
from moekit.routing import Routing, Scores
from moekit.tuning.records import Card, Config

try:
    from moekit.kernels.hopper import handover, packed, token, wide
except Exception as error:  # Gluon is experimental, and a new release can break it in any way
    UNBUILDABLE |= dict.fromkeys(("token", "packed", "wide"), repr(error))


class Launches:
    """One layer's operands for one `top_k`, as views that are made once."""

    def __init__(self, layer: Description, card: Card, top_k: int) -> None:
        self.layer, self.card = layer, card
        up, down = self._matrix(layer.up, layer.up_bias), self._matrix(layer.down, layer.down_bias)
        gate = up if layer.gate is None else self._matrix(layer.gate, layer.gate_bias)
        gated, slots = tl.constexpr(layer.gate is not None), tl.constexpr(top_k)
        self.up = Projection(up, gate, gated, tl.constexpr(layer.activation), None, slots)
        self.down = Projection(down, down, tl.constexpr(False), None, None, slots)
        self.sizes = tl.constexpr(Sizes(top_k, layer.global_experts, layer.local_experts))
        self._launchers = collections.defaultdict[Hashable, Launcher](Launcher)

    def run(
        self, x: Rows, choice: Routing | Scores, config: Config, *, summed: bool
    ) -> torch.Tensor:
        """`[tokens, hidden]`, or if not `summed`, `[pairs, hidden]`."""
        layer, x = self.layer, _dense(x)
        launcher = self._launchers[config, summed, self._kind(x, choice)]
        if config.kernel == "token":
            assert isinstance(x, torch.Tensor)
            routed = self._routes(launcher, choice, config)
            return self._token_layer.run(launcher, x, *routed, config.up, config.down)

        token_format, hidden_format = rounding(layer, self.card, config, x.dtype)
        # First, as the cargo moves while the router runs, and must not be given its memory.
        cargo = self._cargo(x, config, token_format)
        logits, routes = self._routes(launcher, choice, config)
        settled = isinstance(choice, Scores) and logits.raw is None
        first_row = wide.FIRST_ROW if config.kernel == "wide" else 0
        plan = make_plan(
            launcher,
            logits,
            routes,
            config.tokens,
            first_row=first_row,
            cargo=cargo,
            settled=settled,
        )
        rows = first_row + routes.ids.numel()
        if cargo.shuffled is not None:
            x = cargo.shuffled
        elif cargo.rounding.x is not None:
            x = rounded_rows(cargo.rounding, x.dtype)
        elif token_format is not None and isinstance(x, torch.Tensor):
            x = self._quantize_tokens(launcher, x, routes, token_format)
        up = self.up._replace(input_weights=routes.weights) if layer.weight_on_input else self.up
        allocate = functools.partial(
            torch.empty, rows, layer.hidden_size, dtype=x.dtype, device=x.device
        )
        # Where the projections overlap, the outputs must not be given the tokens' memory.
        overlap = config.kernel == "wide" or (
            config.kernel == "packed" and handover.early_rows(plan, config.tokens) is not None
        )
        outputs = allocate() if overlap else None
        hidden = self._hidden(launcher.step("up"), x, up, plan, rows, config, hidden_format)
        del x, cargo
        outputs = allocate() if outputs is None else outputs
        self._multiply(launcher, hidden, self.down, plan, outputs, config, config.down)
        del hidden
        if not summed:
            return combine(launcher, outputs, plan.row_of_pair, None, routes.ids.numel(), 1)
        weights = None if layer.weight_on_input else routes.weights
        return combine(launcher, outputs, plan.row_of_pair, weights, *routes.ids.shape)

    def _kind(self, x: Rows, choice: Routing | Scores) -> Hashable:
        """Besides the config, all of a call that its kernels are compiled for."""
        tokens, sizes = x.shape[0], self.sizes.value
        rows = None if isinstance(x, torch.Tensor) else (x.format, x.scale.dtype)
        routes = (
            choice.kind()
            if isinstance(choice, Scores)
            else (choice.ids.dtype, choice.weights.dtype)
        )
        return tokens == 1, variant(tokens, sizes.top_k, sizes.experts), x.dtype, rows, routes

    @functools.cached_property
    def _token_layer(self) -> "token.TokenLayer":
        on_input = self.layer.weight_on_input
        return token.TokenLayer(self.up, self.down.weights, weight_on_input=on_input)

    def _matrix(self, values: Weight | Rows, bias: torch.Tensor | None = None) -> Matrix:
        return as_matrix(values, bias, fp8_type=self.card.architecture >= 89)

    def _routes(
        self, launcher: Launcher, choice: Routing | Scores, config: Config
    ) -> tuple[router.Logits, Routes]:
        """With logits, the routes are still to be worked out, by the first kernel."""
        logits, expert_map = router.Logits(), self.layer.expert_map
        expert_map = None if expert_map is None else dense(expert_map)
        if isinstance(choice, Scores):
            tokens, rule = choice.logits.shape[0], choice.rule
            if config.kernel == "token" and tokens == 1:
                return router.as_logits(choice), Routes(None, None, expert_map, self.sizes)
            # A sum's order depends on the kernel that it is compiled into.
            fusable = config.kernel != "token" and not self.layer.options.batch_invariant
            if fusable and variant(tokens, rule.top_k, rule.num_experts)[1]:
                logits, choice = router.as_logits(choice), router.empty_routing(choice)
            else:
                choice = router.route(launcher, choice)
        return logits, Routes(dense(choice.ids), dense(choice.weights), expert_map, self.sizes)

    def _cargo(self, x: Rows, config: Config, format: Format | None) -> Cargo:
        """What the plan's launch can do to the tokens."""
        if not isinstance(x, torch.Tensor):
            return NO_CARGO
        if config.kernel == "packed":
            return Cargo(x=x, shuffled=torch.empty_like(x), width=tl.constexpr(x.shape[1]))
        if config.kernel == "wide" and format is not None and not self._spans_batch(format):
            job = rounding_of(x, format, self._input_scale(format))
            return Cargo(rounding=job) if fits(job) else NO_CARGO
        return NO_CARGO

    def _input_scale(self, format: Format) -> torch.Tensor | None:
        return self.layer.input_scale if has_tensor_scale(format) else None

    def _spans_batch(self, format: Format) -> bool:
        """Whether the tokens' scale has to be found from all of them."""
        return has_tensor_scale(format) and self.layer.input_scale is None

    def _quantize_tokens(
        self, launcher: Launcher, x: torch.Tensor, routes: Routes, format: Format
    ) -> QuantizedRows:
        if self._spans_batch(format):
            # A row with no route may hold anything, and must not steer a scale that rows share.
            x = x.masked_fill((self.layer.local_ids(routes.ids) < 0).all(1, keepdim=True), 0)
        return quantize_rows(launcher, x, format, self._input_scale(format), x.dtype)

    def _hidden(
        self,
        launcher: Launcher,
        x: Rows,
        up: Projection,
        plan: Plan,
        rows: int,
        config: Config,
        format: Format | None,
    ) -> Rows:
        shape, device = (rows, self.layer.intermediate_size), x.device
        static = self.layer.down_input_scale if format and has_tensor_scale(format) else None
        hidden: Rows
        if format is None:
            hidden = torch.empty(shape, dtype=x.dtype, device=device)
        elif config.kernel == "wide":
            groups = (rows, -(-shape[1] // 128))
            scale = (
                torch.empty(groups, dtype=torch.float32, device=device)
                if static is None
                else static
            )
            data = torch.empty(shape, dtype=E4M3, device=device)
            hidden = QuantizedRows(format, data, scale, dtype=x.dtype)
        else:
            # Rows that holes leave unwritten must not steer a shared scale either.
            allocate = torch.zeros if has_tensor_scale(format) and static is None else torch.empty
            exact = allocate(shape, dtype=torch.float32, device=device)
            self._multiply(launcher, x, up, plan, exact, config, config.up)
            return quantize_rows(launcher, exact, format, static, x.dtype)
        self._multiply(launcher, x, up, plan, hidden, config, config.up)
        return hidden

    def _multiply(
        self,
        launcher: Launcher,
        source: Rows,
        projection: Projection,
        plan: Plan,
        out: Rows,
        config: Config,
        tile: Tile,
    ) -> None:
        if config.kernel == "wide":
            operands = (self._matrix(source), projection, plan, self._matrix(out))
            wide.wide_gemm(launcher, *operands, config.tokens, tile, self.card.processors)
            return
        assert isinstance(out, torch.Tensor)
        if config.kernel == "packed":
            assert isinstance(source, torch.Tensor)
            packed.packed_gemm(launcher, source, projection, plan, out, config.tokens, tile)
        else:
            portable_gemm(
                launcher,
                self._matrix(source),
                projection,
                plan,
                out,
                config.tokens,
                tile,
                source.dtype,
            )


def _dense(x: Rows) -> Rows:
    if isinstance(x, QuantizedRows):
        parts = (dense(x.data), dense(x.scale))
        overall = None if x.global_scale is None else dense(x.global_scale)
        return QuantizedRows(
            x.format, *parts, dtype=x.dtype, global_scale=overall, columns=x.columns
        )
    return dense(x)
