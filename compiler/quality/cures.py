"""Writes a model and measures it. If a default type harms it, cures are tried, cheapest first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from specc.compiler.lowering.layout_choice import LayoutRules
from specc.compiler.lowering.plan import Planned
from specc.compiler.lowering.precision import INTEGERS, without_fp16
from specc.compiler.output.bundle_writer import BundleWriter
from specc.compiler.quality import diagnosis
from specc.compiler.quality.measuring import measure
from specc.compiler.quality.reference import Reference, run_source
from specc.compiler.quality.smoothing import SmoothedSource
from specc.compiler.sources.base import Announce, Source
from specc.compiler.sources.text.text_assets import TextAssets
from specc.runtime.bundle.manifest import ModelEntry, Quality
from specc.runtime.limits import MAX_KL_DIVERGENCE, MAX_KL_OF_KEPT_GRIDS

# Matmuls whose relative error passes these bounds go to fp32, in turn. About 0.01 is usual.
_GUILTY_ERRORS = (0.16, 0.04, 0.02)
_GUILTY_CACHE = 0.25  # The KV cache is widened if it alone causes this share of the KL bound.


@dataclass(frozen=True)
class _Recipe:
    """One way to write a model."""

    source: Source
    reference: Reference
    types: Mapping[str, str]
    widened: Sequence[str] = ()  # These matrices stay in fp32.
    is_narrow: bool = False  # Whether its int8 matrices go without wide spans.

    @property
    def is_smoothed(self) -> bool:
        return isinstance(self.source, SmoothedSource)

    @property
    def has_wide_int8(self) -> bool:
        """Whether the calibration chose wide spans for a matrix, which `is_narrow` overrules."""
        return "int8-wide" in self.reference.calibration.layouts.values()

    @property
    def keeps_4_bits(self) -> bool:
        layouts = self.reference.calibration.layouts.values()
        return not {"int4-wide", "int4-fine", "mxfp4"}.isdisjoint(layouts)


class _Attempt(NamedTuple):
    recipe: _Recipe
    entries: list[ModelEntry]
    quality: Quality

    @property
    def divergence(self) -> float:
        return inf if self.quality.kl_divergence is None else self.quality.kl_divergence

    @property
    def passes(self) -> bool:
        bound = MAX_KL_OF_KEPT_GRIDS if self.recipe.keeps_4_bits else MAX_KL_DIVERGENCE
        return self.divergence <= bound

    def beats(self, other: "_Attempt") -> bool:
        """A small gain may be chance, and is not worth a wider type."""
        return self.passes or self.divergence < other.divergence / 2


def write_proven(
    writer: BundleWriter,
    ranks: Sequence[Planned],
    text: TextAssets,
    announce: Announce,
    is_target: bool,
) -> list[ModelEntry]:
    """Writes all ranks of one model. The first entry gets the model's quality.

    A drafter cannot change the output, so it is only kept from overflowing.
    """
    return _Model(writer, ranks, text, announce, is_target).write()


class _Model:
    def __init__(
        self,
        writer: BundleWriter,
        ranks: Sequence[Planned],
        text: TextAssets,
        announce: Announce,
        is_target: bool,
    ) -> None:
        self._writer = writer
        self._ranks = ranks
        self._text = text
        self._announce = announce
        self._is_target = is_target
        self._source, _, entry, self._named = ranks[0]
        self._types = entry.types
        self._on_cpu = writer.backend == "onnxruntime"
        # Scaling the columns of weights that fit int4 exactly would take them off its grid.
        self._is_on_grid = self._types["weights"] == self._source.stored_as == "int4"
        self._can_smooth = self._types["activations"] == "int8" and not self._is_on_grid
        self._written: _Recipe | None = None

    def write(self) -> list[ModelEntry]:
        name = self._source.name
        self._announce(f"Compiling {name} with {self._types['weights']} weights")
        best = self._attempt(self._without_overflow(self._recipe(self._source)))
        if self._is_bounded and not best.passes:
            self._announce(f"{name} has {best.quality.summary}; looking for a cure")
            best = self._cured(best)
            if self._written is not best.recipe:
                self._write(best.recipe)
        quality = replace(best.quality, cures=tuple(self._cures(best.recipe)))
        for cure in quality.cures:
            self._announce(f"Cured {name} by {cure}")
        self._announce(f"Quality of {name}: {quality.summary}")
        if self._is_bounded and not best.passes:
            cause = "a type that you name is kept" if self._named else "no one part is to blame"
            self._announce(
                f"That misses the bound of {MAX_KL_DIVERGENCE}, since {cause}; "
                "name a wider type to come closer"
            )
        return [replace(best.entries[0], quality=quality), *best.entries[1:]]

    @property
    def _is_bounded(self) -> bool:
        """Whoever names int4 or fp8 has chosen to lose more than the bound."""
        is_coarse = self._types["weights"] in ("int4", "fp8") and "weights" in self._named
        return self._is_target and not is_coarse

    @property
    def _layout_rules(self) -> LayoutRules | None:
        """Unless int4 was named, it rounds nothing that the publisher kept in more bits."""
        if (weights := self._types["weights"]) not in INTEGERS:
            return None
        narrow = weights if "weights" in self._named else "int8"
        return LayoutRules(weights == "int4", narrow, self._on_cpu)

    def _recipe(self, source: Source) -> _Recipe:
        # A drafter cannot change the output, and in int8 it is near enough as it is.
        guarded = self._is_target and self._types["weights"] in INTEGERS
        calibrates = guarded or self._types["weights"] in ("int4", "fp8")
        smooths = source is not self._source
        reference = run_source(
            source, self._types, self._text, calibrates, smooths, self._layout_rules
        )
        found = reference.calibration
        found = replace(found, balances={}, layouts={}) if self._is_on_grid else found
        found = found if guarded else replace(found, head_outliers=())
        return _Recipe(source, replace(reference, calibration=found), self._types)

    def _without_overflow(self, recipe: _Recipe) -> _Recipe:
        if not recipe.reference.may_overflow:
            return recipe
        self._announce(
            f"{self._source.name} has values up to {recipe.reference.fp16_peak:,.0f}, "
            "so some texts would overflow fp16"
        )
        if self._can_smooth:
            smoothed = self._recipe(SmoothedSource(self._source))
            if not smoothed.reference.may_overflow:
                return smoothed
        return replace(recipe, types=without_fp16(recipe.types, self._named))

    def _cured(self, best: _Attempt) -> _Attempt:
        if best.recipe.keeps_4_bits:  # Kept grids allow no gains, which outliers need.
            self._types = {**self._types, "weights": "int8"}
            best = self._attempt(self._without_overflow(self._recipe(self._source)))
        if not best.passes and best.recipe.has_wide_int8:
            best = self._attempt(replace(best.recipe, is_narrow=True))  # It is never less exact.
        start = best.recipe
        if self._can_smooth and not (best.passes or start.is_smoothed):
            smoothed = self._recipe(SmoothedSource(self._source))
            smoothed = replace(smoothed, types=start.types, is_narrow=True)
            attempt = self._attempt(smoothed)
            # A second fault may hide its gain, so it stays under the next cures unless it harms.
            start = start if best.beats(attempt) else smoothed
            best = attempt if attempt.beats(best) else best
        for recipe in () if best.passes else self._wider(start):
            if (attempt := self._attempt(recipe)).beats(best):
                best = attempt
            if best.passes:
                break
        return best

    def _wider(self, recipe: _Recipe) -> Iterator[_Recipe]:
        """Yields recipes with wider types. Each widens more than the one before it."""
        source, reference = recipe.source, recipe.reference
        if (types := without_fp16(recipe.types, self._named)) != recipe.types and (
            not self._on_cpu
            or diagnosis.cache_divergence(source, reference) > _GUILTY_CACHE * MAX_KL_DIVERGENCE
        ):
            yield (recipe := replace(recipe, types=types))
        if self._on_cpu and "weights" not in self._named:
            errors = diagnosis.matmul_errors(source, reference.tokens, reference.calibration)
            for least in _GUILTY_ERRORS:
                guilty = [name for name, error in errors.items() if error > least]
                if len(guilty) > len(recipe.widened):
                    yield (recipe := replace(recipe, widened=guilty))

    def _attempt(self, recipe: _Recipe) -> _Attempt:
        ranks = self._write(recipe)
        entries = [rank.entry for rank in ranks]
        quality = measure(self._writer.open(entries), ranks, recipe.reference)
        return _Attempt(recipe, entries, quality)

    def _write(self, recipe: _Recipe) -> list[Planned]:
        self._written, found = recipe, recipe.reference.calibration
        if recipe.source.architecture.head_weight in recipe.widened:
            found = replace(found, head_outliers=())  # A head in fp32 needs no care for outliers.
        if recipe.is_narrow:
            narrow = {name: "int8" for name, own in found.layouts.items() if own == "int8-wide"}
            found = replace(found, layouts={**found.layouts, **narrow})
        ranks = [rank._replace(source=recipe.source).retyped(recipe.types) for rank in self._ranks]
        return [
            rank._replace(entry=self._writer.write_model(rank, found, recipe.widened))
            for rank in ranks
        ]

    def _cures(self, recipe: _Recipe) -> Iterator[str]:
        if self._types["weights"] != self._ranks[0].entry.types["weights"]:
            yield "using int8 in place of its own 4-bit weights"
        if recipe.is_narrow and recipe.has_wide_int8:
            yield "keeping a scale for every 64 inputs"
        if recipe.is_smoothed:
            yield "smoothing its outliers"
        if recipe.types["activations"] != self._types["activations"]:
            yield "using bf16 in place of fp16"
        elif recipe.types["kv"] != self._types["kv"]:
            yield "keeping its KV cache in fp32"
        if names := [name.removesuffix(".weight") for name in recipe.widened]:
            more = f" and {len(names) - 3} more matrices" if len(names) > 3 else ""
            yield f"keeping {', '.join(names[:3])}{more} in fp32"
