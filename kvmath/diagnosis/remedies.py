"""The cheapest changes that make a server start and hold a request."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._core.errors import KvmathError
from .._core.search import largest
from .._core.terms import plain
from ..engines import Engine
from ..engines.engine import LARGEST_SHARE
from ..engines.startup import start
from ..formulas.weights import weight_bytes
from ..planning.layouts import layouts_of
from ..specs.deployment import LAYOUT, Deployment
from ..specs.placement import HiSparse
from ..specs.view import view_of

_MOST_GPUS, _MOST_LAYOUTS = 256, 3
_FEW_REQUESTS = 32
_SHARES = (0.8, 0.85, 0.9, 0.92)  # of a GPU's memory
_CONTEXT_STEP, _LEAST_CONTEXT = 1024, 2048  # a shorter one is not worth offering


class Remedy(NamedTuple):
    deployment: Deployment
    verdict: str


def changes(before: Deployment, after: Deployment) -> dict[str, Any]:
    return {name: getattr(after, name) for name, value in after if value != vars(before)[name] and name[0] != "_"}


def shares_of(setup: Deployment, engine: Engine) -> list[float]:
    """Those worth trying, from the smallest."""
    most = engine.largest_share(view_of(setup))
    return [*(share for share in _SHARES if share < most), most]


def on_one_gpu(setup: Deployment) -> Deployment:
    return setup.replace(**{name: Deployment.model_fields[name].default for name in (*LAYOUT, "redundant_experts")})


def with_copies(layout: Deployment, setup: Deployment) -> list[Deployment]:
    """Another layout with the set-up's redundant experts, and then without, as they may not spread evenly there."""
    copies = setup.redundant_experts if layout.ep else 0
    return [layout.replace(redundant_experts=copies), layout] if copies else [layout]


def narrower_weights(setup: Deployment) -> list[str]:
    weights = weight_bytes(setup.model, weight_dtype=setup.weight_dtype)
    dtypes = ("auto", "fp8", "int4") if setup.weight_dtype == "fp32" else ("fp8", "int4")
    return [dtype for dtype in dtypes if weight_bytes(setup.model, weight_dtype=dtype) < 0.8 * weights]


class Remedies:
    """`judge` gives a deployment's verdict, or `no` if it fails at the central estimate. The default is capacity's."""

    def __init__(self, setup: Deployment, engine: Engine, judge: Callable[[Deployment], str] | None = None) -> None:
        self._setup, self._engine, self._judge = setup, engine, judge or self._as_capacity
        self._wanted: tuple[str, ...] = ("yes", "tight")

    def _as_capacity(self, setup: Deployment) -> str:
        startup = start(self._engine, view_of(setup), setup.max_model_len or 1)
        return str(startup.verdict) if startup.fits else "no"

    def _refusal(self, setup: Deployment) -> str | None:
        view = view_of(setup)
        return self._engine.refusal(self._engine.as_served(view)) if self._engine.applies_to(view) else None

    def _share(self, setup: Deployment) -> float:
        return getattr(setup, self._engine.memory_share) or 0

    def _with_share(self, setup: Deployment, share: float) -> Deployment:
        return setup.replace(**{self._engine.memory_share: share})

    def _sparing_system(self, setup: Deployment) -> Deployment:
        """With no more of a memory that the CPU shares than is likely to be free."""
        most = self._engine.largest_share(view_of(setup))
        return self._with_share(setup, most) if most < min(self._share(setup), LARGEST_SHARE) else setup

    def cheapest_first(self, *, tight: bool = False) -> list[Remedy]:
        """A shorter context, a smaller batch, more of the memory, fewer bits, another layout, more GPUs.

        A set-up that is `tight` already gets only those that give a plain yes.
        """
        self._wanted = ("yes",) if tight else ("yes", "tight")
        setup = self._setup = self._sparing_system(self._setup)
        longest = setup.model.max_context
        if longest and (setup.max_model_len or 0) > longest:
            setup = self._setup = setup.replace(max_model_len=longest)
        if enough := self._first([setup]):
            return [enough]
        shorter, cheap = self._shorter(setup), list(self._cheap_changes())
        found = [shorter, *map(self._first, cheap)]
        escalations = list(self._dearer_changes())
        if not any(found):  # then try the cheap changes together
            together = {name: value for variants in cheap for name, value in changes(setup, variants[-1]).items()}
            escalations.insert(0, [setup.replace(**together)])
        for variants in escalations:
            # Failing that, with a shorter context; and with fewer requests, which a hybrid's states may need.
            fewer = variants[-1].replace(max_num_seqs=min(setup.max_num_seqs or _FEW_REQUESTS, _FEW_REQUESTS))
            remedy = self._first(variants)
            if not remedy and not shorter:
                remedy = self._shorter(variants[-1]) or self._first([fewer]) or self._shorter(fewer)
            found.append(remedy)
        return [*filter(None, found), *self.layouts(setup.gpus)]

    def longest_context(self) -> Deployment:
        """What `--max-model-len auto` comes to."""
        most, safe = self._setup.max_model_len or 1, self._sparing_system(self._setup)
        longest = largest(lambda n: self._verdict(safe.replace(max_model_len=n)) == "yes", most)
        self._setup = self._setup.replace(max_model_len=longest or min(most, _LEAST_CONTEXT))
        return self._setup

    def layouts(self, gpus: int) -> list[Remedy]:
        """The nearest that fit on this many GPUs or, doubling them, on the fewest; and on twice those if tight."""
        setup, found = self._sparing_system(self._setup), list[Remedy]()

        def distance(remedy: Remedy) -> tuple[bool, bool, int, float]:
            view, context = view_of(remedy.deployment), setup.max_model_len or _LEAST_CONTEXT
            held = plain(start(self._engine, view, context).likely.pool.requests(context) * view.dp)
            return remedy.verdict != "yes", view.pp > setup.pp, len(changes(setup, remedy.deployment)), -held

        base, most = on_one_gpu(setup), _MOST_GPUS
        while gpus <= most:
            every = (view.deployment for view in layouts_of(view_of(base), gpus, None))
            layouts = (layout for layout in every if layout.gpus == gpus and layout.ep >= setup.ep)
            fitting = filter(None, (self._first(with_copies(layout, setup)) for layout in layouts))
            found += sorted(fitting, key=distance)[:_MOST_LAYOUTS]
            if found:
                most = min(most, gpus if found[0].verdict == "yes" else 2 * gpus)
            gpus *= 2
        return found

    def _verdict(self, setup: Deployment) -> str:
        try:
            return "no" if self._refusal(setup) else self._judge(setup)
        except KvmathError:
            return "no"

    def _first(self, variants: list[Deployment]) -> Remedy | None:
        """The first that surely fits, else the first that may."""
        best, most = None, self._engine.largest_share(view_of(self._setup))  # a larger share may itself be the trouble
        modest = (self._with_share(setup, most) for setup in variants if self._share(setup) > most)
        for setup in itertools.chain(variants, modest):
            if (verdict := self._verdict(setup)) == "yes":
                return Remedy(setup, verdict)
            if verdict in self._wanted:
                best = best or Remedy(setup, verdict)
        return best

    def _shorter(self, setup: Deployment) -> Remedy | None:
        """The longest context that surely fits, else that may. Rounding it down leaves room for runs to differ."""
        most = (setup.max_model_len or 0) // _CONTEXT_STEP

        def steps(verdicts: tuple[str, ...]) -> int:
            return largest(lambda n: self._verdict(setup.replace(max_model_len=n * _CONTEXT_STEP)) in verdicts, most)

        contexts = (steps(verdicts) * _CONTEXT_STEP for verdicts in (("yes",), self._wanted) if most)
        context = next((context for context in contexts if context >= _LEAST_CONTEXT), None)
        return self._first([setup.replace(max_model_len=context)]) if context else None

    def _cheap_changes(self) -> Iterator[list[Deployment]]:
        """Each kind of change that keeps the checkpoint, from its mildest form to its strongest."""
        setup, usual = self._setup, self._engine.default_limits(view_of(self._setup))
        requests, tokens = setup.max_num_seqs or usual.requests, setup.max_num_batched_tokens or usual.tokens
        batches = [setup.replace(max_num_seqs=fewer) for fewer in (256, 128, 64, _FEW_REQUESTS) if fewer < requests]
        yield [
            *batches,
            setup.replace(max_num_seqs=min(requests, _FEW_REQUESTS), max_num_batched_tokens=min(tokens, 2048)),
        ]
        if larger := [share for share in shares_of(setup, self._engine) if share > self._share(setup)]:
            yield [self._with_share(setup, share) for share in larger]
        if setup.kv_cache_memory is not None:
            yield [setup.replace(kv_cache_memory=None)]
        if self._narrower_kv:
            yield [setup.replace(**self._narrower_kv)]

    def _dearer_changes(self) -> Iterator[list[Deployment]]:
        setup = self._setup
        if setup.kv_dtype != "auto" and self._refusal(setup):
            yield [setup.replace(kv_dtype="auto")]
        for dtype in narrower_weights(setup):
            yield [setup.replace(weight_dtype=dtype, **kv) for kv in ({}, self._narrower_kv)]
        if setup.kv_placement is None and any(getattr(m, "top_k", None) for m in view_of(setup).mixers):
            yield [setup.replace(kv_placement=HiSparse("host-pcie5"))]

    @property
    def _narrower_kv(self) -> dict[str, str]:
        view = view_of(self._setup)
        takes_fp8 = plain(view.kv.width) > 1 and not self._refusal(self._setup.replace(kv_dtype="fp8"))
        return {"kv_dtype": "fp8"} if takes_fp8 else {}
