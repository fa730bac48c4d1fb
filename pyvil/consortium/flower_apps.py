"""The client and the server app for Flower, which only carry the bytes of the two parts."""

import json
import time
import traceback
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid, ServerApp

from pyvil.errors import PyvilError, listing

#: Begins each line of the server's log that is meant for the user.
PREFIX = "pyvil: "
_POLL_SECONDS = 0.5
#: How long a node may take to give its name, and how often the absent ones are named again.
_GREETING_SECONDS = 30
#: A request that fails in one of these ways may get through at another try.
_PASSING = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
    ErrorCode.CLIENT_APP_CRASHED,
)
_TRIES = 3

client, server = ClientApp(), ServerApp()


@client.query()
def tell_name(message: Message, context: Context) -> Message:
    """Quick, since it needs no torch."""
    site = unicodedata.normalize("NFC", str(context.node_config.get("site", "")).strip())
    return Message(_records(site=site), reply_to=message)


@client.train()
def do_work(message: Message, context: Context) -> Message:
    """The node's own config says where its images are. No message can name a path to read."""
    own: dict[str, Any] = context.node_config
    options = own.get("device", "auto"), own.get("skip-small-classes", False)
    try:
        from pyvil.consortium.at_site import answer

        reply = answer(_payload(message), own["data"], str(own["site"]), *options)
    except Exception as error:
        # Flower would send its text to the centre. That may name files, so it stays in this log.
        print(f"{PREFIX}error: {error}", flush=True)
        if not isinstance(error, OSError | PyvilError):
            traceback.print_exc()
        return Message(_records(refused=True), reply_to=message)
    return Message(_records(reply), reply_to=message)


@server.main()
def lead(grid: Grid, context: Context) -> None:
    from pyvil.consortium.at_centre import coordinate

    job = json.loads(str(context.run_config["job"]))
    exchange = GridExchange(grid, job.pop("patience"))
    try:
        coordinate(exchange, **job | {"out": Path(job["out"])})
    except (OSError, PyvilError) as error:
        _tell(f"error: {error}")
        raise  # After a SystemExit, Flower would drop that line and leave the job running.
    _tell(f"Saved in {job['out']}")


class GridExchange:
    """Reaches each site by name. A request that a site has lost is sent to it again."""

    def __init__(self, grid: Grid, patience: float) -> None:
        self.grid, self.patience, self.roll = grid, patience, RollCall(grid)

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        replies, open_messages, losses = dict[str, bytes](), dict[str, str](), Counter[str]()
        sent: dict[str, tuple[int, float]] = {}
        deadline = time.monotonic() + self.patience
        while (waiting := [s for s in requests if s not in replies]) or not self.roll.is_settled:
            if (now := time.monotonic()) > deadline:
                raise PyvilError(
                    f"the site {listing(waiting or self.roll.disputed)} has not answered in "
                    f"{self.patience:g} s. Once it is back, the same command resumes the rounds."
                )
            nodes = self.roll.call(requests)
            for site in waiting:
                node, (asked, when) = nodes.get(site), sent.get(site, (None, now))
                if node is None:
                    sent.pop(site, None)
                elif node != asked or now - when > self.patience / 3:
                    open_messages[_push(self.grid, node, "train", requests[site])] = site
                    sent[site] = node, now
            for reply in self.grid.pull_messages(list(open_messages)) if open_messages else ():
                site = open_messages.pop(reply.metadata.reply_to_message_id)
                if reply.has_error() and reply.error.code in _PASSING and losses[site] < _TRIES - 1:
                    _tell(f"The site {site} has lost a request, and will be asked again.")
                    losses[site] += 1
                    sent.pop(site, None)
                elif reply.has_error() or "refused" in reply.content["facts"]:
                    raise PyvilError(f"the site {site} could not do its part. Its log says why.")
                else:
                    replies[site] = _payload(reply)
            time.sleep(_POLL_SECONDS)
        return replies


class RollCall:
    """Which node is which site.

    Flower lists a node for a while after it has died, and its site may be back by then as another.
    So when a name is taken, its first holder is asked again: only if it answers are there two.
    """

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._nodes: dict[str, int] = {}
        self._greeted: set[int] = set()
        #: For each open greeting, its node and when it was sent.
        self._greetings: dict[str, tuple[int, float]] = {}
        self._replaced: dict[int, str] = {}
        self._told: tuple[list[str], float] = [], 0

    @property
    def disputed(self) -> list[str]:
        """The names that two nodes may hold."""
        return sorted(set(self._replaced.values()))

    @property
    def is_settled(self) -> bool:
        """Whether every node has had its chance to claim a name."""
        return not self._replaced and not self._is_listening()

    def call(self, sites: Collection[str]) -> dict[str, int]:
        """The node of each site that is online."""
        online = set(self.grid.get_node_ids())
        for site in [site for site, node in self._nodes.items() if node not in online]:
            _tell(f"The site {site} has dropped out. Waiting for it to come back.")
            del self._nodes[site]
        self._replaced = {node: site for node, site in self._replaced.items() if node in online}
        self._greetings = {key: each for key, each in self._greetings.items() if each[0] in online}
        for node in sorted(online - self._greeted):
            self._greet(node)
        self._greeted = online
        for reply in self.grid.pull_messages(list(self._greetings)) if self._greetings else ():
            self._hear(self._greetings.pop(reply.metadata.reply_to_message_id)[0], reply, sites)
        self._name_the_absent([site for site in sites if site not in self._nodes])
        return self._nodes

    def _greet(self, node: int) -> None:
        self._greetings[_push(self.grid, node, "query")] = node, time.monotonic()

    def _is_listening(self) -> bool:
        since = time.monotonic() - _GREETING_SECONDS
        return any(when > since for _, when in self._greetings.values())

    def _hear(self, node: int, reply: Message, sites: Collection[str]) -> None:
        was_replaced = self._replaced.pop(node, None) is not None
        if reply.has_error():
            if not was_replaced:
                _tell(f"The node {node} could not give its name. Is pyvil installed there?")
        elif (site := str(reply.content["facts"]["site"])) not in sites:
            _tell(
                f"The node {node} calls itself {site!r}, which is none of {listing(list(sites))}."
            )
        elif (other := self._nodes.setdefault(site, node)) != node:
            if was_replaced:
                raise PyvilError(
                    f"the nodes {node} and {other} both call themselves {site}. Give each its own "
                    "`site` in its node config, or stop one."
                )
            _tell(f"Another node calls itself {site}. Asking whether the first has dropped out.")
            self._nodes[site], self._replaced[other] = node, site
            self._greet(other)

    def _name_the_absent(self, absent: list[str]) -> None:
        (told, when), now = self._told, time.monotonic()
        if (
            absent
            and not self._is_listening()
            and (absent != told or now > when + _GREETING_SECONDS)
        ):
            _tell(f"Waiting for {listing(absent, 20)} to connect.")
            self._told = absent, now


def _push(grid: Grid, node: int, kind: str, payload: bytes = b"") -> str:
    (identity,) = grid.push_messages([Message(_records(payload), node, kind)])
    return identity


def _records(payload: bytes = b"", **facts: Any) -> RecordDict:
    """Flower sends an array in small chunks. Any other record is one message, of limited size."""
    records = RecordDict({"facts": ConfigRecord(facts)})
    if payload:
        records["payload"] = ArrayRecord({"bytes": Array("uint8", (len(payload),), "raw", payload)})
    return records


def _payload(message: Message) -> bytes:
    return message.content.array_records["payload"]["bytes"].data


def _tell(text: str) -> None:
    print(*(PREFIX + line for line in text.splitlines()), sep="\n", flush=True)
