"""The fuser's locks. A fork waits for them, so that no child inherits half a plan, a compile or an emulated launch."""

import os
from threading import RLock

PREPARING = RLock()  # held to define, plan or compile
EMULATING = RLock()  # emulator.cpp holds one launch at a time. A thread that needs both takes this one last.

for _lock in (EMULATING, PREPARING):  # a fork takes them in reverse
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
