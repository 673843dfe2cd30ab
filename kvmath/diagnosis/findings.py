"""A verdict on a set-up, from our estimates and what a log says."""

import math

from .._core.errors import KvmathError
from .._core.records import call_of
from .._core.terms import plain
from .._core.units import Quantity, measured
from ..engines.startup import Startup
from ..specs.deployment import LAYOUT, Deployment
from .launch import Launch
from .remedies import changes


def figure(name: str, value: float) -> Quantity | float:
    if name in ("weights", "available_kv"):
        return measured(round(value) if value % 1 == 0 else value, "B")
    return value if name == "concurrency_per_rank" else int(value)


class Findings:
    """Our estimates, corrected by what the log says."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._pasted, self.setup, log = launch, launch.pasted, launch.setup, launch.pasted.log
        self.figures, self._limit = (log.figures, log.limit) if log else ({}, None)
        self._stop = log.stop if log else None
        self._refusal = launch.bad_layout
        self.predicted: Startup | None = None
        self.startup: Startup | None = None
        if not self._refusal:
            try:
                self.predicted = self.startup = self._started(self.setup)
            except KvmathError as error:
                self._refusal = str(error)
        # An excerpt may not say when CUDA ran out. If the weights fit, it was not as they loaded.
        is_excerpt = log and not (log.arguments or log.resolved or log.figures)
        if self._stop == "memory" and is_excerpt and self.predicted and plain(self.predicted.available_kv_low) > 0:
            self._stop = "serving"
        self._beside_pool = self._stop == "serving" or (self._stop == "memory" and "tokens_per_rank" in self.figures)
        self._error = 0.0  # the logged KV memory, less ours
        if self.predicted and self.setup.kv_cache_memory is None:
            if (pool := self._logged_pool()) is not None:
                self._error = pool - plain(self.predicted.available_kv)
                self.startup = self._on_pool(self.setup, pool)
            elif "weights" in self.figures:
                self._error = plain(self.predicted.weights) - self.figures["weights"]
        ours = self.predicted and plain(self.predicted.weights)
        if ours and abs(self.figures.get("weights", ours) / ours - 1) > 0.15:
            launch.notes.append("The logged weights are far from ours: is the model the checkpoint that was served?")

    def _logged_pool(self) -> float | None:
        if "available_kv" in self.figures or "tokens_per_rank" not in self.figures:
            return self.figures.get("available_kv", 0 if self._stop == "pool" else None)
        return self.figures["tokens_per_rank"] * 2**40 / max(1, plain(self._on_pool(self.setup, 2**40).tokens_per_rank))

    @property
    def is_about_sizes(self) -> bool:
        return bool(self._stop or not self._pasted.error or not self.startup or self.verdict(self.setup) == "no")

    def finding(self) -> tuple[str, str | None]:
        """The verdict, and its cause."""
        mistakes = " ".join(f"{mistake.cause}." for mistake in self._launch.mistakes)
        if self._stop:
            return "no", self._logged_cause()
        if self._pasted.error:
            also = mistakes or (self._shortage() if self._refusal or self.is_about_sizes else "No size explains that.")
            return "no", f'It stopped with "{self._pasted.error}". {also}'
        if self._pasted.ready or "tokens_per_rank" in self.figures:
            return "yes", None
        verdict = "no" if self._refusal else self.verdict(self.setup)
        if mistakes:
            return "no", f"{mistakes} {self._shortage()}" if verdict == "no" else mistakes
        return verdict, None if verdict == "yes" else self._shortage()

    def _logged_cause(self) -> str:
        if self._stop == "busy":
            return (
                f"Only {self._limit or 0:.0%} of the GPU's memory was free at the start: less than the line asks for."
            )
        if self._stop == "states":
            return f"The pool has recurrent states for {self._limit or 0:,.0f} requests, fewer than may run at once."
        if self._stop == "context":
            return "The context is beyond the model's limit."
        if self._stop == "pool":
            return self._shortage()
        if self._stop == "serving":
            when = "as it served" if self._pasted.ready else "in a request or the warm-up, since the weights fit"
            return f"The GPU ran out of memory {when}: too little is left beside the KV cache for a step's activations."
        if self._beside_pool:
            return "The GPU ran out of memory after the KV cache was made: too little is left beside it."
        return f"The GPU ran out of memory {'after' if 'weights' in self.figures else 'as'} the weights loaded."

    def _shortage(self) -> str:
        if (startup := self.startup) is None:
            return f"{self._refusal}."
        context, limit = self.setup.max_model_len or 0, self.setup.model.max_context
        weights = figure("weights", self.figures.get("weights", plain(startup.weights)))
        longest = int(self.figures.get("longest_request", startup.longest_request))
        if limit and context > limit:
            return f"The context of {context:,} tokens is beyond the model's limit of {limit:,}."
        if not longest or not plain(startup.available_kv):
            return f"The weights take {weights} of each GPU, which leaves no room for the KV cache."
        left = figure("available_kv", plain(startup.available_kv))
        room = f"The weights take {weights} of each GPU and leave {left} for the KV cache"
        if longest < context:
            return f"{room}: enough for {longest:,} tokens, but the context is {context:,}."
        unsure = (
            "that leaves too little beside them" if startup.verdict == "no" else "that is too near a limit to be sure"
        )
        return f"{room}, but {startup.late_failure or unsure}."

    @property
    def works_if_freed(self) -> bool:
        """Whether other processes on the GPU are all that stops it."""
        return self._stop == "busy" and self.predicted is not None and self.predicted.verdict == "yes"

    def first_step(self) -> Deployment:
        """The set-up with the change that the log's error calls for."""
        setup, share = self.setup, self._share(self.setup) or getattr(self.predicted, "mem_fraction_static", 0.9)
        field = self._launch.engine.memory_share
        if self._stop == "busy" and self._limit:
            return setup.replace(**{field: max(0.01, math.floor(100 * self._limit - 0.5) / 100)})
        if self._stop == "states" and self._limit:
            return setup.replace(max_num_seqs=max(1, int(self._limit)))
        if self._beside_pool:
            return setup.replace(**{field: max(0.01, round(share - 0.05, 2))})
        return setup

    def verdict(self, setup: Deployment) -> str:
        """A logged figure has no range. It holds for other contexts and KV dtypes, and guides the rest."""
        ours, changed = self._started(setup), changes(self.setup, setup).keys()
        same_weights = not changed & {"weight_dtype", *LAYOUT}
        if not self._mends(setup, ours, same_weights):
            return "no"
        verdict = ours.verdict if ours.fits or not changed else "no"
        if self._error and setup.kv_cache_memory is None:
            low, pool = (plain(size) + self._error_of(setup) for size in (ours.available_kv_low, ours.available_kv))
            if same_weights and self.startup is not self.predicted and self.startup:
                gain = pool - plain(self.startup.available_kv)  # only this is still an estimate
                low = pool - abs(gain) / 2
            # The log has shown that the pool fits beside the weights, so only its size is asked about.
            surely, probably = (
                self._on_pool(setup, size).likely.suffices and not ours.too_long for size in (low, pool)
            )
            verdict = "yes" if surely else "tight" if probably else "no"
        return "tight" if verdict == "yes" and self._stop in ("memory", "serving") and same_weights else verdict

    def _mends(self, setup: Deployment, ours: Startup, same_weights: bool) -> bool:
        """Whether a set-up does anything about a stop that our estimates may not show."""
        share, most = self._share(setup) or 0, self._share(self.first_step()) or 1
        if self._stop == "busy" or self._beside_pool:
            return share <= most
        if self._stop == "memory":
            smaller_batch = (
                "weights" in self.figures and setup.max_num_batched_tokens != self.setup.max_num_batched_tokens
            )
            return smaller_batch or not self.predicted or plain(ours.weights) < 0.9 * plain(self.predicted.weights)
        return self._stop is None or bool(changes(self.setup, setup))

    def on_logged_pool(self, setup: Deployment) -> Deployment:
        """With the KV memory that it would have, by how far the log's is from our estimate."""
        if not self._error or setup.kv_cache_memory is not None:
            return setup
        return self._on_pool(setup, plain(self._started(setup).available_kv) + self._error_of(setup)).view.deployment

    def _error_of(self, setup: Deployment) -> float:
        """With other weights on a GPU, only bad news from the log carries over."""
        return min(self._error, 0) if changes(self.setup, setup).keys() & {"weight_dtype", *LAYOUT} else self._error

    def _started(self, setup: Deployment) -> Startup:
        return call_of(self._launch.engine.log(setup)).result  # type: ignore[no-any-return]

    def _on_pool(self, setup: Deployment, size: float) -> Startup:
        return self._started(setup.replace(kv_cache_memory=measured(max(0, size), "B")))

    def _share(self, setup: Deployment) -> float | None:
        share: float | None = getattr(setup, self._launch.engine.memory_share)
        return share
