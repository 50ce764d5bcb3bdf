"""Where to save and what to keep. A new policy is one file and one line here."""

from warmstate.cache.policies.adaptive import AdaptivePolicy
from warmstate.cache.policies.base import CachePolicy
from warmstate.cache.policies.lru import LruPolicy, NoCachePolicy, SparsePolicy

POLICIES: dict[str, type[CachePolicy]] = {"adaptive": AdaptivePolicy, "lru": LruPolicy, "sparse": SparsePolicy}

__all__ = ["POLICIES", "CachePolicy", "NoCachePolicy"]
