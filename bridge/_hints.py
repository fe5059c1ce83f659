"""The settings that weights cannot tell, for files that come without a config."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Hints:
    n_heads: int | None = None
    """Query heads, if the file does not say."""
    context_len: int | None = None
    """The longest sequence that the model takes, if the file does not say, or to change it."""
    rope_theta: float | None = None
    """RoPE's base, if the file does not say."""
    norm_eps: float | None = None
    """RMSNorm's epsilon, if the file does not say."""
    rope_factor: float | None = None
    """The factor of RoPE's scaling, which Meta's files do not say."""
    layout: str | None = None
    """The source's layout, in place of the detected one. FILE.py:NAME is a bridge.Layout."""
    ignore_keys: tuple[str, ...] | None = None
    """Keys in the source's config to ignore, if you know that they do not change the model."""
    revision: str | None = None
    """The branch, tag or commit of a Hub id. OWNER/NAME@REVISION works too."""
    step: int | None = None
    """Which checkpoint of a run to take, if not the newest."""
    base: str | None = None
    """The model that a peft adapter is for, in place of the one that it names."""

    def __post_init__(self) -> None:
        if isinstance(self.ignore_keys, str):
            object.__setattr__(self, "ignore_keys", (self.ignore_keys,))
