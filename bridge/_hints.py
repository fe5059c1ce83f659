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
    revision: str | None = None
    """The branch, tag or commit of a Hub id. OWNER/NAME@REVISION works too."""
