"""Takes runs through their rounds. Runs that have been equal so far share one node, in memory and in the store."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from robaudit.execution.functions import hash_function
from robaudit.execution.hashing import hash_values
from robaudit.execution.store import Store
from robaudit.pipeline.seeding import seeded
from robaudit.result.evidence import Columns
from robaudit.runners.federated.federation import Federation, Outcome, State
from robaudit.runners.federated.plan import RoundPlan, Run, plan_round
from robaudit.spec.defenses import OwnAggregator

# A checkpoint is deleted once the next is written. Some small ones stay, for defences that are added later.
_KEPT_EVERY = 10
_KEPT_NUMBERS = 2_000_000


@dataclass
class Node:
    """The model after one round."""

    key: str
    number: int = 0
    after: "tuple[Node, RoundPlan] | None" = None
    state: State | None = None
    """Held only while it is the newest of a run."""


@dataclass
class Trace:
    records: list[Columns]
    """One for each round, up to the last or to one that diverged."""
    attribution: Columns | None = None


class History:
    def __init__(self, federation: Federation, store: Store) -> None:
        self._federation, self._store = federation, store
        self._setting, self._claim = federation.setting, federation.setting.claim

    def trace(self, runs: Sequence[Run], on_round: Callable[[int], None]) -> list[Trace]:
        traces = [Trace([]) for _ in runs]
        accuracies: list[list[float]] = [[] for _ in runs]
        heads = dict.fromkeys(range(len(runs)), Node(self._federation.key))
        for number in range(1, self._claim.training.rounds + 1):
            parents, reached = list(heads.values()), dict[str, tuple[Node, Columns]]()
            for position, parent in list(heads.items()):
                plan = plan_round(self._claim, runs[position], number, accuracies[position])
                node = Node(_key_after(parent, plan), number, (parent, plan))
                if node.key not in reached:
                    reached[node.key] = node, self._record(node)
                heads[position], record = reached[node.key]
                traces[position].records.append(record)
                if record["diverged"]:
                    del heads[position]
                elif "correct" in record:
                    accuracies[position].append(record["correct"].sum() / len(self._setting.test_y))
            for parent in parents:
                self._release(parent)
            on_round(number)
        for position, node in heads.items() if self._claim.explain else ():
            traces[position].attribution = self._attribution(node)
        return traces

    def _record(self, node: Node) -> Columns:
        training = self._claim.training
        evaluated = node.number % training.evaluate_every == 0 or node.number == training.rounds
        key = hash_values("round", node.key, evaluated and [self._setting.test_key, self._claim.explain])
        return self._store.cached(key, lambda: self._play_and_measure(node, evaluated))

    def _play_and_measure(self, node: Node, evaluated: bool) -> Columns:
        assert node.after
        parent, plan = node.after
        before = self._state(parent)
        outcome = self._federation.play(before, plan, node.number)
        measured = self._measure(before, outcome) if evaluated and not outcome.diverged else {}
        diverged = outcome.diverged or measured is None
        if not diverged:
            if node.number == self._claim.training.rounds:  # The first weights may hide it, as a gain of zero does.
                self._federation.check_alone(outcome.state)
            self._keep(node, outcome.state)
        flipped = int(outcome.flipped.count_nonzero()) / len(outcome.flipped)
        values = outcome.counts | {"threshold": plan.threshold, "flipped_share": flipped, "diverged": diverged}
        return {name: np.array(value) for name, value in values.items()} | (measured or {})

    def _measure(self, before: State, outcome: Outcome) -> Columns | None:
        with seeded(0, before.vector.device):  # for a model that draws even in eval mode
            counts = self._federation.evaluate(outcome.state)
            return counts | self._federation.influence(before, outcome) if counts and self._claim.explain else counts

    def _attribution(self, node: Node) -> Columns:
        def attribute() -> Columns:
            with seeded(0, self._setting.test_x.device):
                return self._federation.attribute(self._state(node))

        return self._store.cached(hash_values("attribution", node.key, self._setting.test_key), attribute)

    def _state(self, node: Node) -> State:
        """From memory, from its checkpoint, or played again from the nearest earlier one."""
        if node.state is None:
            replay, earlier = [], node
            while (state := self._restore(earlier)) is None:
                assert earlier.after
                replay.append((earlier.after[1], earlier.number))
                earlier = earlier.after[0]
            for plan, number in reversed(replay):
                state = self._federation.play(state, plan, number).state
            node.state = state
        return node.state

    def _restore(self, node: Node) -> State | None:
        if node.after is None:
            return self._federation.start
        if (arrays := self._store.get(node.key)) is None:
            return None
        tensors = {name: torch.from_numpy(array).to(self._setting.test_x.device) for name, array in arrays.items()}
        return State(tensors.pop("model"), {int(client): history for client, history in tensors.items()})

    def _keep(self, node: Node, state: State) -> None:
        node.state = state
        tensors = {"model": state.vector} | {str(client): history for client, history in state.histories.items()}
        self._store.put(node.key, {name: tensor.cpu().numpy() for name, tensor in tensors.items()})

    def _release(self, node: Node) -> None:
        """Once every run has gone on from it. One that was only passed by is another audit's last, and stays."""
        state, node.state = node.state, None
        if state and (node.number % _KEPT_EVERY or state.histories or len(state.vector) > _KEPT_NUMBERS):
            self._store.discard(node.key)


def _key_after(node: Node, plan: RoundPlan) -> str:
    own = isinstance(plan.aggregate, OwnAggregator) and hash_function(plan.aggregate.function)
    return hash_values(node.key, plan, own)
