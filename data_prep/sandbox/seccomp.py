"""The system calls that sandboxed code may not make, as the BPF program that bubblewrap loads."""

import errno
import platform
import struct

from midtrain_common.errors import MidtrainError

MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""Each architecture's column in the tables below, and the kernel's AUDIT_ARCH for it."""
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
CLONE = (56, 220)
CLONE_NEWUSER = 0x10000000
SOCKET = (41, 198)
AF_VSOCK = 40
X32_CALLS = 0x40000000

# BPF's operations.
LOAD = 0x20
IF_EQUAL = 0x15
IF_ANY_BIT = 0x45
RETURN = 0x06
# Byte offsets in the kernel's struct seccomp_data.
CALL = 0
ARCHITECTURE = 4
FIRST_ARGUMENT = 16
# What a filter returns. A refused call fails as if the kernel did not have it.
ALLOW = 0x7FFF0000
REFUSE = 0x00050000 | errno.ENOSYS


def instruction(operation: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    """One BPF instruction, as the kernel's struct sock_filter."""
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, value)


def refuse(condition: int, value: int) -> bytes:
    """Two instructions that refuse the call if the loaded word meets the condition, and else go on."""
    return instruction(condition, value, skip_if_false=1) + instruction(RETURN, REFUSE)


def refuse_by_argument(call: int, condition: int, value: int) -> bytes:
    """Instructions that refuse one system call if its first argument meets the condition, and else allow it."""
    check = instruction(LOAD, FIRST_ARGUMENT) + refuse(condition, value) + instruction(RETURN, ALLOW)
    return instruction(IF_EQUAL, call, skip_if_false=4) + check


def filter_program() -> bytes:
    """The whole filter for this machine. It allows every call that it does not name."""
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
