"""An elastic job on namespace nodes, whose workers say who they are and then wait for the file `go`."""

from .jobs import UNTIL_GO, read_events, sh
from .process import wait_until
from .sandbox import IDISTRUN

# Each worker also names those of other generations that are alive as it starts.
WORKER = sh(f"""
    for file in pid.*; do
      [ "${{file%.*}}" = "pid.$IDIST_GENERATION" ] || ! grep -qs '^State:.[RSD]' "/proc/$(cat "$file" 2>&-)/status" ||
        echo "overlap with $file"
    done
    echo $$ > "pid.$IDIST_GENERATION.$RANK"
    echo "generation $IDIST_GENERATION rank $RANK of $WORLD_SIZE restarts $TORCHELASTIC_RESTART_COUNT pid $$"
    [ ! -e "bad.$(hostname)" ] || exit 9
    {UNTIL_GO}""")


class ElasticJob:
    def __init__(self, cluster, nnodes, *options, endpoint="n1", program=WORKER):
        self.cluster = cluster
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-conf", "last_call_timeout=1"]
        self._line = [IDISTRUN, "--nnodes", nnodes, *meeting, *options]
        self._program = program
        self.launchers = {}
        self._all = []

    def start(self, *nodes):
        for node in nodes:
            events = ["--events", f"events.{node.name}"]
            self.launchers[node.name] = node.start(*self._line, *events, *self._program)
            self._all.append(self.launchers[node.name])

    def __getitem__(self, name):
        return self.launchers[name]

    def wait_for_nodes(self, *names):
        """Waits until just these are in the last generation. Returns each one's event, in the order of their ranks."""

        def events():
            every = [
                event for path in self.cluster.folder.glob("events.*") for event in read_events(path, "generation")
            ]
            last = max((event["generation"] for event in every), default=0)
            found = sorted((e for e in every if e["generation"] == last), key=lambda event: event["node_rank"])
            return (
                found if sorted(e["host"] for e in found) == sorted(names) and found[0]["nodes"] == len(names) else None
            )

        try:
            return wait_until(events, f"the job is on {names}")
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self._all}") from None

    def worker_on(self, event):
        """The pid of the worker of a node's `generation` event."""
        return int(self[event["host"]].wait_for(rf"^generation {event['generation']} rank .* pid (\d+)$")[0])

    def finish(self, *names):
        self.cluster.write("go", "")
        for name in names:
            self[name].wait()
        assert not any("overlap" in launcher.out for launcher in self._all), self._all


def hosts_of(events):
    return [event["host"] for event in events]
