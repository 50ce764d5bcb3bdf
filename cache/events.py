"""What a rank tells the router of its checkpoints."""

from enum import StrEnum
from typing import NamedTuple

from warmstate.cache.hashing import PrefixKey


class Tier(StrEnum):
    DEVICE = "device"
    HOST = "host"
    DISK = "disk"
    PEER = "peer"  # another rank's device or host memory


class CacheEvent(NamedTuple):
    """A prefix became resumable from one of a rank's tiers, or stopped being so."""

    key: PrefixKey
    resumable: bool
    tier: Tier = Tier.DEVICE
