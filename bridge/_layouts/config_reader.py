"""A checkpoint's config while it is read, and the flags that say what it leaves out."""

from collections.abc import Iterator, Mapping
from typing import Any

from bridge._hints import Hints
from minillm_jax._base.errors import InputError, require

NO_HINTS = Hints()


class ConfigReader(Mapping[str, Any]):
    """It notes which keys are looked up, so that the others can be refused."""

    def __init__(
        self,
        where: object,
        config: Mapping[str, Any],
        hints: Hints = NO_HINTS,
        usual: Mapping[str, Any] | None = None,
    ) -> None:
        self.where, self.hints, self.config = where, hints, config
        self._values = {**(usual or {}), **config}
        self.looked_up: set[str] = set()
        self.hints_used: set[str] = set()
        self.notices: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.looked_up.add(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def first(self, *keys: str) -> Any:
        """The value of a key that has several spellings, which must agree."""
        values = {key: value for key in keys if (value := self.get(key)) is not None}
        chosen = next(iter(values.values()), None)
        require(
            all(value == chosen for value in values.values()),
            f"{self.where} has {' and '.join(f'{k} {v}' for k, v in values.items())}; keep one.",
        )
        return chosen

    def number(self, key: str) -> Any:
        """Positive, or None."""
        value = self.get(key)
        require(
            value is None or (type(value) in (int, float) and value > 0),
            f"{key} is {value!r:.60} in {self.where}; it must be a positive number.",
        )
        return value

    def refusal(self, key: str, reason: str) -> InputError:
        return InputError(f"{self.where} has {key} {self.get(key)!r:.60}, {reason}.")

    def setting(self, name: str, stated: Any, usual: float | None = None) -> Any:
        """One that no shape tells. Falling back on the `usual` is announced."""
        hint, flag = getattr(self.hints, name), f"--{name.replace('_', '-')}"
        self.hints_used.add(name)
        require(
            None in (hint, stated) or hint == stated or name == "context_len",
            f"{self.where} says that {name} is {stated}, not {hint}; leave out {flag}.",
        )
        value = stated if hint is None else hint
        if value is None:
            require(
                usual is not None,
                f"{self.where} does not say what {name} is, and the weights cannot tell; give it "
                f"with {flag} ({name}= in Python).",
            )
            self.notices.append(
                f"{self.where} has no {name}, so it is taken to be {usual:g}; see {flag}."
            )
            return usual
        require(
            type(value) in (int, float) and (value > 0 or name == "norm_eps"),
            f"{name} is {value!r} for {self.where}; it must be a positive number.",
        )
        return value
