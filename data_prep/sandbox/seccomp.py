"""The system calls that sandboxed code may not make, as the BPF program that bubblewrap loads."""

import errno
import platform
import struct

from midtrain_common.errors import MidtrainError

MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""Each one's column in the tables below, and the kernel's AUDIT_ARCH for it."""
REFUSED = {
    # The kernel's keyrings belong to no namespace, and hold Kerberos tickets.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # These would get memory that the limit on address space does not count.
    "unshare": (272, 97),
    "shmget": (29, 194),
    "msgget": (68, 186),
    # These read and write a process's memory.
    "ptrace": (101, 117),
    "process_vm_readv": (310, 270),
    "process_vm_writev": (311, 271),
    # A filter cannot see their arguments. The C library falls back on clone.
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
}
CLONE, CLONE_NEWUSER = (56, 220), 0x10000000
SOCKET, AF_VSOCK = (41, 198), 40
X32_CALLS = 0x40000000

LOAD, IF_EQUAL, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x45, 0x06
CALL, ARCHITECTURE, FIRST_ARGUMENT = 0, 4, 16
ALLOW, REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS


def instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


def refuse(condition: int, value: int) -> bytes:
    return instruction(condition, value, skip_if_false=1) + instruction(RETURN, REFUSE)


def refuse_by_argument(call: int, condition: int, value: int) -> bytes:
    check = instruction(LOAD, FIRST_ARGUMENT) + refuse(condition, value) + instruction(RETURN, ALLOW)
    return instruction(IF_EQUAL, call, skip_if_false=4) + check


def filter_program() -> bytes:
    if platform.machine() not in MACHINES:
        raise MidtrainError(f"code can be isolated on {' and '.join(MACHINES)}, and this is {platform.machine()}.")
    column, architecture = MACHINES[platform.machine()]
    return b"".join(
        [
            instruction(LOAD, ARCHITECTURE),
            instruction(IF_EQUAL, architecture, skip_if_true=1),
            instruction(RETURN, REFUSE),
            instruction(LOAD, CALL),
            refuse(IF_ANY_BIT, X32_CALLS),
            *(refuse(IF_EQUAL, numbers[column]) for numbers in REFUSED.values()),
            refuse_by_argument(CLONE[column], IF_ANY_BIT, CLONE_NEWUSER),
            # A virtual machine's sockets to its host are in no network namespace.
            refuse_by_argument(SOCKET[column], IF_EQUAL, AF_VSOCK),
            instruction(RETURN, ALLOW),
        ]
    )
