"""The autoscaler's provider in the tests. It imports little, since the autoscaler loads it."""

from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

QUOTA_FILE = "no-quota"


class Provider(FakeMultiNodeProvider):
    """Starts nodes on this machine, unless the head's folder holds `QUOTA_FILE`."""

    def create_node_with_resources_and_labels(self, *args, **kwargs):
        if Path(QUOTA_FILE).exists():
            raise RuntimeError("the quota is used up")
        super().create_node_with_resources_and_labels(*args, **kwargs)
