"""Opening the log that `data` names, and choosing what to read of its contexts."""

from manyarms.bandits.evaluate.settings import EvaluateSettings, LogSettings
from manyarms.bandits.live.database import is_store
from manyarms.bandits.live.log import StoreLog
from manyarms.bandits.logs.dsjson import JsonLog
from manyarms.bandits.logs.log import Fields, Log
from manyarms.bandits.logs.tabular import TableLog
from manyarms.bandits.logs.vowpal import VowpalLog, dialect_of
from manyarms.errors import SettingError
from manyarms.tables.files import container_at
from manyarms_models.bandits.base import Policy as AnyBandit
from manyarms_models.bandits.named import Bandit

_ROLES = ("arm", "reward", "propensity")
_KEYS = {
    "table": (*_ROLES, "position", "items", "sheet"),
    "store": ("rewards",),
    "cb": (),
    "cb_eval": (),
    "cb_adf": ("arm",),
    "dsjson": ("arm",),
}


def open_log(data: LogSettings) -> tuple[Log, LogSettings]:
    """The log, and the settings that read the same rows of it again."""
    format = data.format or _format_of(data)
    for key in (*_KEYS["table"], "rewards"):
        if key not in _KEYS[format] and getattr(data, key) is not None:
            raise SettingError(f"data.{key}", f"a log of the format {format} does not take this; remove it.")
    data = data.model_copy(update={"format": format})
    if format == "store":
        store = StoreLog(data.log, data.rewards)
        return store, data.model_copy(update={"rewards": store.rewards})
    if format == "table":
        roles = {role: getattr(data, role) or role for role in _ROLES}
        roles |= {"position": data.position} if data.position else {}
        return TableLog(data.log, roles, data.sheet), data.model_copy(update=roles)
    if format == "dsjson":
        return JsonLog(data.log, data.arm), data
    return VowpalLog(data.log, format, data.arm), data


def ranks_items(settings: EvaluateSettings, saved: AnyBandit | None) -> bool:
    """Whether the target judges candidates by their features, and has no arms."""
    return settings.target.kind == "items" or not (saved is None or isinstance(saved, Bandit))


def fields_for(settings: EvaluateSettings, log: Log, saved: AnyBandit | None) -> Fields:
    """`data.context`, or else what the target needs."""
    names = settings.data.context
    texts = frozenset(settings.data.categorical)
    numbers: frozenset[str] = frozenset()
    categories: frozenset[tuple[str, str]] = frozenset()
    ranks = ranks_items(settings, saved)
    nested = ranks or (isinstance(saved, Bandit) and bool(saved.encoding and saved.encoding.hashed))
    # A store's catalogue may have outgrown the limit on arms, and a uniform target needs no names.
    nameless = isinstance(log, StoreLog) and settings.target.kind == "uniform" and not settings.data.arms
    if nested:
        names = names if log.has_own_fields else names or []
    elif isinstance(saved, Bandit) and saved.encoding is not None:
        needed = saved.encoding.fields
        names = needed if names is None else names
        for name in set(needed) - set(names):
            raise SettingError("data.context", f"the saved bandit needs {name}. Add it, or remove the list.")
        numbers = frozenset(needed) - set(saved.encoding.texts)
        texts = (texts | set(saved.encoding.texts)) - numbers
        categories = frozenset((name, text) for name, known in saved.encoding.texts.items() for text in known)
    elif isinstance(saved, Bandit) and not (names is None and log.vectors):
        if len(names or ()) != saved.features:
            raise SettingError(
                "data.context",
                f"the saved bandit takes plain vectors. Name its {saved.features} features here, in order.",
            )
        numbers = frozenset(names or ())
        texts = frozenset()
    elif names is None and not (log.has_own_fields and (saved or settings.target.is_fitted)):
        names = []
    if names is not None and len(set(names)) < len(names):
        raise SettingError("data.context", "a field is named twice.")
    if texts and (log.sparse or log.vectors):
        raise SettingError(
            "data", f"{min(texts)} is wanted as text, but this log's contexts are all numbers."
        )
    by_place = log.has_items and (ranks or nameless)
    return Fields(None if names is None else tuple(names), texts, numbers, categories, nested, by_place)


def _format_of(data: LogSettings) -> str:
    if is_store(data.log):
        return "store"
    if container_at(data.log) != "text" or data.reward or data.propensity:
        return "table"
    return dialect_of(data.log) or "table"
