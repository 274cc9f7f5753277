"""Where the points come from, and which of them are audited."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from robaudit.spec.base import Count, FieldError, Flag, Name, Number, NumberOrName, SpecPath, Strict
from robaudit.spec.steps import Step


def _spelled(value: Any) -> Any:
    return "" if value is None else str(value).lower() if isinstance(value, bool) else value


Category = Annotated[Name, BeforeValidator(_spelled)] | Annotated[Literal[""], BeforeValidator(_spelled)]


class ArrayNames(Strict):
    x: Name = "x"
    """The array of inputs."""
    y: Name = "y"
    """The array of labels."""


class DataSpec(Strict):
    path: SpecPath
    """An .npz, .npy or IDX file, a table (CSV or Parquet), or a folder of images."""
    arrays: ArrayNames | None = None
    """For an .npz file whose arrays have other names, like `{x: x_test, y: y_test}`."""
    labels: SpecPath | None = None
    """For a folder, in place of subfolders: a table with a header, like `file,label`. Only the files that it lists are
    points, and a name may lack its ending or subfolder if only one file fits. For an .npy or IDX file, the labels in
    the same order."""
    label_column: Name | None = None
    """The table's column of labels. Default: the one named `label`, `labels`, `y`, `target` or `class`."""
    label_map: dict[Category, NumberOrName] = Field(default_factory=dict)
    """From a label as the data spells it to the number or the name of the model's class."""
    indices: SpecPath | None = None
    """A file of row numbers, from 0: text, JSON, .npy, or a table with an `index` column. `limit` and `sample` then
    choose among these."""
    limit: Count | None = None
    """Only the first so many points."""
    sample: Count | None = None
    """So many points drawn at random, by the spec's seed."""
    stratify: Flag = False
    """With `sample`: each class gets its share to within one point, and each point has the same chance."""
    prepare: list[Step] = Field(default_factory=list)
    """Steps applied before the perturbation. Default: a hub model's own."""
    public: Flag = False
    """Whether pages and summaries may show inputs and witnesses."""
    color: Literal["rgb", "bgr", "grey"] | None = None
    """For a folder. Default: rgb, or grey for a model that takes only that."""
    channels_last: Flag = False
    """For arrays: the images are saved as (points, height, width, channels), or grey ones as (points, height,
    width)."""
    features: list[Name] = Field(default_factory=list)
    """For a table: the model's inputs, in its order. Default: every column but the labels."""
    categories: dict[Name, Annotated[list[Category], Field(min_length=1)]] = Field(default_factory=dict)
    """For a table: a column's categories, in the model's order. Default: a text column's values, sorted as scikit-learn
    does. Listing a column of numbers makes it categorical."""
    encoding: Literal["one_hot", "ordinal"] = "one_hot"
    """For a table: how a category reaches a model that takes one row of numbers. Each column is encoded where it
    stands."""
    fill: dict[Name, Annotated[Number | Name, Field(union_mode="left_to_right")]] = Field(default_factory=dict)
    """For a table: what stands for a column's missing values (an empty cell, `?`, `NA`, `N/A`, `NaN`, `null`,
    `None`)."""

    @property
    def input_array(self) -> str:
        """With the file, it says which points the row numbers stand for."""
        return self.arrays.x.lower() if self.arrays else "x"

    @model_validator(mode="after")
    def _one_selection(self) -> Self:
        if self.limit and self.sample:
            raise FieldError("`limit` takes the first points and `sample` draws at random; keep one of them", "sample")
        if self.stratify and not self.sample:
            raise FieldError("goes with `sample`; give the sample's size, or remove this key", "stratify")
        return self
