"""A policy gets the same features from a logged Personalizer event as from the request behind it."""

import asyncio
import json
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_equal

from manyarms.bandits.evaluate.scan import Scan, scan_log
from manyarms.bandits.logs.dsjson import JsonLog
from manyarms.bandits.logs.log import Fields
from manyarms.bandits.serving.personalizer import MultiSlotRankRequest, rank_slots
from manyarms_models.bandits.features import leaves, merged

KEYS = st.sampled_from(["a", "b", "id", "i", "j", "slot", "userId", "_note", "_text"])
LEAVES = st.sampled_from([0, 7, 2.5, True, None, "x", "two words", "k=v"])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=4
)
FEATURES = st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=2)


def entries(tree):
    return sorted(map(repr, leaves(tree)))


def call_of(body):
    """What the service asks of its bandit."""
    request = mock.AsyncMock()
    request.service.bandit.return_value.submit.return_value.items = []
    asyncio.run(rank_slots(request, body))
    return request.service.bandit.return_value.submit.call_args.args[0]


@settings(max_examples=150)
@given(context=FEATURES, action=FEATURES, slot=FEATURES)
def test_the_log_and_the_service_give_the_same_features(context, action, slot):
    request = MultiSlotRankRequest(
        eventId="1",
        contextFeatures=context,
        actions=[{"id": "tea", "features": action}],
        slots=[{"id": "top", "baselineAction": "tea", "features": slot}],
    )
    logged = {
        "FromUrl": context,
        "_multi": [{"_tag": "tea", "i": {"constant": 1, "id": "tea"}, "j": action}],
        "_slots": [{"_id": "top", "sj": slot}],
    }
    Path("log").write_text(json.dumps({"c": logged, "_outcomes": [{"_label_cost": 0, "_a": [0], "_p": [1]}]}))
    log = JsonLog(Path("log"), None)
    call = call_of(request)
    served = call.context
    in_slot = [{"slot": features}] if (features := call.slots[0]["features"]) else []

    offer = next(log.batches(Fields(None, nested=True, by_place=True))).offers.iloc[0]
    assert entries(offer["context"]) == entries(merged([served, *in_slot]))
    assert entries(offer["items"][0]) == entries(call.items[0])

    encoding = scan_log([log], Scan(Fields(None), None, "", False, False), None, keep=False).encoding
    assert_equal(encoding.encode(served), encoding.encode(next(log.batches(Fields(None))).context)[0])
