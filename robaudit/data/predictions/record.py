"""What a model said about labelled rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from robaudit.stats.calibration.scores import Scores


@dataclass(frozen=True)
class Answers:
    """All that some files keep: the predicted class and its probability."""

    prediction: np.ndarray
    confidence: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "Answers":
        return Answers(self.prediction[rows], self.confidence[rows])


@dataclass(frozen=True)
class Predictions:
    source: Path
    output: Scores | Answers
    labels: np.ndarray
    """int64 positions in `classes`."""
    classes: list[str]
    index: np.ndarray
    """Each row's position in the file."""
    columns: dict[str, np.ndarray] = field(default_factory=dict)
    """Whatever else the file has for each row."""
    edges: np.ndarray | None = None
    """(2, edges), if the rows are all the nodes of a graph."""
    array: str = "x"
    """For a pipeline's scores: the array of the file that held the inputs."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: np.ndarray) -> "Predictions":
        columns = {name: column[rows] for name, column in self.columns.items()}
        output, labels = self.output[rows], self.labels[rows]
        return replace(self, output=output, labels=labels, index=self.index[rows], columns=columns, edges=None)
