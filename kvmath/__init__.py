"""The arithmetic of LLM inference: does it fit, how fast can it possibly go, how fast will it probably go, and why.

>>> import kvmath as km
>>> km.kv_cache("llama-3.1-70b", context="32K").total
10 GiB
"""

import lazy_loader as _lazy_loader

__version__ = "0.2.0"

# Each name in `__init__.pyi` is imported on first use, so a hunch does not wait for the planner to load.
_load, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    import inspect
    import sys

    from ._core.errors import suggestion
    from ._core.spellings import showing_its_signature

    if name not in __all__:
        raise AttributeError(f"kvmath has no {name!r}; {suggestion(name, __all__, 'dir(kvmath) lists what it has')}")
    if inspect.isfunction(thing := _load(name)):
        thing = showing_its_signature(thing)
        setattr(sys.modules[thing.__module__], name, thing)  # where pickle looks for it
    globals()[name] = thing
    return thing
