"""The test's `ray` command. It forms clusters without looking up its own address.

The test's processes run with RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, which keeps Ray from finding a
host's address by way of a public one. It also makes `ray start` refuse to join, which is undone here.
"""

import os
import sys

from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
vars(services).update(node_ip_address_from_perspective=lambda address=None: os.environ["TEST_HOST_ADDRESS"])
sys.exit(main())
