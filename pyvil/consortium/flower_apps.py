"""The client and the server app for Flower, which only carry the bytes of the two parts."""

import json
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from pyvil.errors import PyvilError, listing

#: Begins each line of the server's log that is meant for the user.
PREFIX = "pyvil: "
_POLL_SECONDS = 0.5

client, server = ClientApp(), ServerApp()


@client.query()
def tell_name(message: Message, context: Context) -> Message:
    """Quick, since it needs no torch."""
    return _reply(message, site=str(context.node_config.get("site", "")))


@client.train()
def do_work(message: Message, context: Context) -> Message:
    """The node's own config says where its images are. No message can name a path to read."""
    own: dict[str, Any] = context.node_config
    options = own.get("device", "auto"), own.get("skip-small-classes", False)
    try:
        from pyvil.consortium.at_site import answer

        reply = answer(_content(message)["request"], own["data"], own["site"], *options)
    except Exception as error:
        # Flower would send its text to the centre. That may name files, so it stays in this log.
        print(f"{PREFIX}error: {error}", flush=True)
        if not isinstance(error, OSError | PyvilError):
            traceback.print_exc()
        return _reply(message, refused=True)
    return _reply(message, reply=reply)


@server.main()
def lead(grid: Grid, context: Context) -> None:
    from pyvil.consortium.at_centre import coordinate

    job = json.loads(str(context.run_config["job"]))
    exchange = GridExchange(grid, job.pop("patience"))
    try:
        coordinate(exchange, **job | {"out": Path(job["out"])})
    except (OSError, PyvilError) as error:
        _tell(f"error: {error}")
        raise SystemExit(2) from error
    _tell(f"Saved in {job['out']}")


class GridExchange:
    """Reaches each site by name. A request that a site has lost is sent to it again."""

    def __init__(self, grid: Grid, patience: float) -> None:
        self.grid, self.patience = grid, patience
        self.nodes: dict[str, int] = {}
        self._greeted: set[int] = set()
        self._greetings: set[str] = set()

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        replies, open_messages = dict[str, bytes](), dict[str, str]()
        sent: dict[str, tuple[int, float]] = {}
        deadline = time.monotonic() + self.patience
        while waiting := [site for site in requests if site not in replies]:
            if (now := time.monotonic()) > deadline:
                raise PyvilError(
                    f"the site {listing(waiting)} has not answered in {self.patience:g} s. Once it "
                    "is back, the same command resumes the rounds."
                )
            online = self._meet_new_nodes()
            for site in waiting:
                node, (asked, when) = self.nodes.get(site), sent.get(site, (None, now))
                if node is not None and node not in online:
                    _tell(f"The site {site} has dropped out. Waiting for it to come back.")
                    self._greeted.discard(self.nodes.pop(site))
                    sent.pop(site, None)
                elif node is not None and (node != asked or now - when > self.patience / 3):
                    open_messages[self._push(node, "train", request=requests[site])] = site
                    sent[site] = node, now
            for reply in self.grid.pull_messages(list(open_messages)) if open_messages else ():
                site = open_messages.pop(reply.metadata.reply_to_message_id)
                if reply.has_error():
                    _tell(f"The site {site} has lost a request, and will be asked again.")
                elif "refused" in (content := _content(reply)):
                    raise PyvilError(f"the site {site} could not do its part. Its log says why.")
                else:
                    replies[site] = content["reply"]
            time.sleep(_POLL_SECONDS)
        return replies

    def _meet_new_nodes(self) -> set[int]:
        """Ask each for its name; returns all that are online."""
        online = set(self.grid.get_node_ids())
        self._greetings |= {self._push(node, "query") for node in online - self._greeted}
        self._greeted |= online
        for reply in self.grid.pull_messages(list(self._greetings)) if self._greetings else ():
            self._greetings.remove(reply.metadata.reply_to_message_id)
            if not reply.has_error():
                if (site := _content(reply)["site"]) in self.nodes:
                    _tell(f"The site {site} dropped out, and is back. Its round is done again.")
                self.nodes[site] = reply.metadata.src_node_id
        return online

    def _push(self, node: int, kind: str, **content: Any) -> str:
        records = RecordDict({"pyvil": ConfigRecord(content)})
        (identity,) = self.grid.push_messages([Message(records, node, kind)])
        return identity


def _content(message: Message) -> Any:
    return message.content["pyvil"]


def _reply(message: Message, **content: Any) -> Message:
    return Message(RecordDict({"pyvil": ConfigRecord(content)}), reply_to=message)


def _tell(text: str) -> None:
    print(*(PREFIX + line for line in text.splitlines()), sep="\n", flush=True)
