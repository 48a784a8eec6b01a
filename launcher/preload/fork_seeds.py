"""Gives each worker the random generators that its own imports would have left.

One that the system seeded, and from which nothing was drawn, is seeded anew in each fork. One whose seed or state a
module chose stays as it is. Any other use of the system's randomness rules out forking: its result may be anywhere.
"""

from __future__ import annotations

import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    from fork_watch import Watch


class Generator:
    """One that the system has seeded."""

    def __init__(self, name: str, state: Callable[[], Any], renew: Callable[[], object]) -> None:
        self.name, self.state, self.renew = name, state, renew
        self.first_state = state()
        self.is_chosen = self.was_drawn_from = self.may_be_drawn_from = False
        self.is_saved = False  # a module has its state, and has not put it back

    def is_untouched(self) -> bool:
        return bool(self.state() == self.first_state)

    def choose(self) -> None:
        """Comes just before its state is replaced."""
        self.was_drawn_from |= not self.is_chosen and not self.is_untouched()
        self.is_chosen = True

    def save(self) -> None:
        self.is_saved |= not self.is_chosen


def numpy_state(bits: Any) -> object:
    parts = [part.tolist() if hasattr(part, "tolist") else part for part in bits.state["state"].values()]
    return parts, getattr(bits._seed_seq, "n_children_spawned", 0)


def numpy_generator(name: str, bits: Any) -> Generator:
    return Generator(name, lambda: numpy_state(bits), bits.__init__)


class Seeds:
    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.generators: dict[int, Generator] = {}  # by the id of the object, which each keeps alive
        self.new_in_numpy: list[Any] = []
        self.renewals: list[Callable[[], object]] = []
        self.replaced: list[tuple[object, str, object]] = []
        self.random: Any = None
        watch.loaded.update({"random": self.on_random, "numpy.random": self.on_numpy, "torch": self.on_torch})
        calls = watch.actions["c_call"]
        calls.update(dict.fromkeys(("seed", "setstate", "manual_seed", "set_state"), self.before_seed))
        calls.update(dict.fromkeys(("initial_seed", "get_state", "clone_state"), self.on_seed_read))
        calls["getstate"] = self.on_state_saved
        calls.update(dict.fromkeys(("urandom", "getrandom", "RAND_bytes"), self.on_entropy), read=self.on_read)
        watch.actions["c_return"]["seed"] = self.after_seed

    def replace(self, owner: object, name: str, stand_in: object) -> None:
        self.replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, stand_in)

    def on_random(self, random: Any) -> None:
        self.random, self.plain_seed = random, random.Random.seed
        self.add_python(random._inst)
        self.watch.on_known_package = self.excuse_draws

        # For those that are made where the watch is off. No module keeps a method, as it might a function.
        def seed(generator: Any, a: Any = None, *more: Any, **keywords: Any) -> None:
            self.plain_seed(generator, a, *more, **keywords)
            if self.watch.is_in_known_package and generator is not random._inst:
                self.generators.pop(id(generator), None)
                if a is None:
                    self.add_python(generator).may_be_drawn_from = True

        self.replace(random.Random, "seed", seed)

    def add_python(self, generator: Any) -> Generator:
        name = "random" if generator is self.random._inst else "a random.Random()"
        native = self.random.Random.__base__
        added = Generator(name, lambda: native.getstate(generator), lambda: self.plain_seed(generator))
        if earlier := self.generators.get(id(generator)):
            added.was_drawn_from = earlier.was_drawn_from
        self.generators[id(generator)] = added
        return added

    def excuse_draws(self) -> None:
        """Those that a known package makes from `random`. It has 624 words ready, which only a seed would replace."""
        shared = self.generators[id(self.random._inst)]
        if shared.is_chosen or shared.is_untouched():
            return
        shared.was_drawn_from |= self.watch.is_in_known_package
        replay = self.random.Random.__base__(0)
        replay.setstate(shared.first_state)
        replay.random()
        if replay.getstate()[:-1] == shared.state()[:-1]:
            shared.first_state = shared.state()

    def on_numpy(self, random: Any) -> None:
        bits = random.mtrand._rand._bit_generator
        added = self.generators[id(bits)] = numpy_generator("numpy.random", bits)

        # No profiler sees the calls of these.
        def seed(seed: Any = None) -> None:
            if seed is not None or added.is_chosen or self.renewals:
                added.choose()
                random.mtrand.seed(seed)

        def set_state(state: Any) -> None:
            added.choose()
            added.is_saved = False
            random.mtrand.set_state(state)

        def get_state(legacy: bool = True) -> Any:
            if not self.watch.is_in_known_package:
                added.save()
            return random.mtrand.get_state(legacy)

        self.replace(random, "seed", seed)
        self.replace(random, "get_state", get_state)
        self.replace(random, "set_state", set_state)

    def on_torch(self, torch: Any) -> None:
        default = torch.default_generator
        self.generators[id(default)] = Generator(
            "PyTorch's generator", lambda: default.get_state().tolist(), default.seed
        )

    def before_seed(self, frame: FrameType, method: Any) -> None:
        if method.__name__ == "seed" and type(method.__self__).__module__ == "torch._C":
            self.watch.reject(frame, "draws a seed")
        if generator := self.generators.get(id(method.__self__)):
            generator.choose()
            generator.is_saved &= method.__name__ != "setstate"

    def on_state_saved(self, _: FrameType, method: Any) -> None:
        if generator := self.generators.get(id(method.__self__)):
            generator.save()

    def after_seed(self, frame: FrameType, method: Any) -> None:
        if not self.random or frame.f_code is not self.plain_seed.__code__ or frame.f_locals["a"] is not None:
            return
        while frame.f_back and frame.f_globals.get("__name__") in ("random", __name__):
            frame = frame.f_back
        # That one replaces its generator in every fork, and TemporaryFiles sees to its names.
        if frame.f_globals.get("__name__") != "tempfile":
            self.add_python(method.__self__)

    def on_seed_read(self, frame: FrameType, method: Any) -> None:
        generator = self.generators.get(id(method.__self__))
        if generator and not generator.is_chosen:
            self.watch.reject(frame, f"reads the seed of {generator.name}")

    def on_read(self, frame: FrameType, method: Any) -> None:
        file = method.__self__
        if type(file).__module__ == "_io" and getattr(file, "name", None) in ("/dev/urandom", "/dev/random"):
            self.watch.reject(frame, "draws random bytes")

    def on_entropy(self, frame: FrameType, _: object) -> None:
        """NumPy asks for it while it makes a generator, even a RandomState with a seed. That is the youngest one."""
        kind = getattr(sys.modules.get("numpy.random"), "BitGenerator", ())
        bits = next((each for each in reversed(gc.get_objects(0)) if issubclass(type(each), kind)), None)
        if bits is None or bits._seed_seq is not None or bits in self.new_in_numpy or id(bits) in self.generators:
            self.watch.reject(frame, "draws random bytes")
        self.new_in_numpy.append(bits)

    def hazard(self) -> str | None:
        for bits in self.new_in_numpy:
            if bits._seed_seq is not None and id(bits) not in self.generators:
                added = self.generators[id(bits)] = numpy_generator("a NumPy generator", bits)
                added.first_state = numpy_state(type(bits)(type(bits._seed_seq)(bits._seed_seq.entropy)))
        first_states = [each.first_state for each in self.generators.values()]
        for each in self.generators.values():
            has_spread = not each.is_untouched() and (not each.is_chosen or each.state() in first_states)
            if (each.was_drawn_from or each.is_saved or has_spread) and not each.may_be_drawn_from:
                return f"uses {each.name} without a seed, and all workers and restarts would draw the same"
        return None

    def complete(self) -> None:
        for owner, name, original in self.replaced:
            setattr(owner, name, original)
        self.renewals = [each.renew for each in self.generators.values() if not each.is_chosen or each.is_untouched()]
        if self.random:
            # Python itself seeds this one afresh in every fork.
            state = self.random.getstate()
            self.renewals.insert(0, lambda: self.random.setstate(state))

    def renew(self) -> None:
        for renew in self.renewals:
            renew()
