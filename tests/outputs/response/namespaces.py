"""Three network namespaces, joined to nothing else: home, a router, and the outside."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

HOME, OUTSIDE = ("10.0.7.7", "10.0.7.8", "fd00::7"), ("203.0.113.13", "203.0.113.14", "2001:db8::13")
ROUTER = "203.0.113.1"
_GATEWAYS = (("10.0.7.1", "fd00::1"), (ROUTER, "2001:db8::1"))
_PORT = 4000
_HAND_OVER = f"""
import socket, sys
bound = socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET, socket.SOCK_DGRAM)
bound.bind((sys.argv[1], {_PORT}))
socket.send_fds(socket.socket(fileno=0), [b"."], [bound.fileno()])
"""


class Namespace:
    """It lasts until its one process reads the end of its input."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo made; read _"]
        process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert process.stdout.readline() == b"made\n"
        self.pid, self.enter = process.pid, ["nsenter", f"--net=/proc/{process.pid}/ns/net"]

    def run(self, script):
        return subprocess.check_output([*self.enter, "sh", "-ec", script], text=True)

    def bind(self, address):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            subprocess.run(
                [*self.enter, sys.executable, "-Sc", _HAND_OVER, address], stdin=theirs, check=True
            )
            return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])


class Network:
    def __init__(self, stack):
        self.router, self._sockets, self._sent = Namespace(stack), {}, 0
        self.router.run("cd /proc/sys/net; echo 1 > ipv4/ip_forward; echo 1 > ipv6/conf/all/forwarding")
        for number, (addresses, gateways) in enumerate(zip((HOME, OUTSIDE), _GATEWAYS, strict=True)):
            side = Namespace(stack)
            self.router.run(f"ip link add name side{number} type veth peer name uplink netns {side.pid}")
            self.router.run(_addressed(f"side{number}", gateways))
            side.run(
                _addressed("uplink", addresses) + "".join(f"; ip route add default via {g}" for g in gateways)
            )
            self._sockets |= {address: stack.enter_context(side.bind(address)) for address in addresses}
        self._sockets[ROUTER] = stack.enter_context(self.router.bind(ROUTER))

    def arrives(self, source, destination):
        """Whether one UDP packet gets there."""
        self._sent += 1
        self._sockets[destination].settimeout(0.1)
        with suppress(TimeoutError, PermissionError):
            self._sockets[source].sendto(b"%d" % self._sent, (destination, _PORT))
            while self._sockets[destination].recv(20) != b"%d" % self._sent:
                pass
            return True
        return False


def _addressed(link, addresses):
    adds = [f"ip address add {a}/{'64 nodad' if ':' in a else 24} dev {link}" for a in addresses]
    return "; ".join([*adds, f"ip link set {link} up"])


@contextmanager
def network():
    with ExitStack() as stack:
        yield Network(stack)
