"""The settings that determine a problem instance: its teacher, data and initial student."""

import functools
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from qsweep._util.errors import QsweepError
from qsweep._util.settings_validation import (
    Choice,
    Real,
    Section,
    Whole,
    to_decimal,
    to_list,
    to_real,
)
from qsweep.model.array_checks import MAX_SAMPLES
from qsweep.model.array_files import ArrayFile
from qsweep.model.complex_field import COMPLEX, RANK_TWO, ComplexRankOne, RankTwo
from qsweep.model.plugin_sensing import PluginSensing
from qsweep.model.sensing import OPERATORS, RANK_ONE, Sensing, to_sensing
from qsweep.plugins.plugin_registry import (
    REGISTERED,
    SLOTS,
    PluginUse,
    all_keys,
    bind,
    find,
    keys_named,
    to_name,
)

MAX_D = 4096
MAX_WIDTH = 100_000
MAX_SEED = 2**63 - 1

Distribution = Literal["gaussian", "rademacher", "sphere"]
Init = Literal["identity", "gaussian", "spectral", "optimal-spectral"]
TEACHERS, DISTRIBUTIONS, INITS = (
    ("gaussian", "orthonormal"),
    get_args(Distribution),
    (*get_args(Init), "warm"),
)
# What a certificate can decide: whether the teacher is the only fit, or the only one of least
# trace.
CRITERIA = UNIQUE, LEAST_TRACE = "unique", "least-trace"
FILE_KEYS = ("teacher_file", "inputs_file")
LEAST_HELD_OUT = 10  # the fewest rows of an inputs_file left over to score the student
Dimension = Annotated[Whole, Field(ge=1, le=MAX_D)]
Width = Annotated[Whole, Field(ge=1, le=MAX_WIDTH)]
Samples = Annotated[Whole, Field(ge=1, le=MAX_SAMPLES)]
Seed = Annotated[Whole, Field(ge=0, le=MAX_SEED)]


def one_of(slot: str, names: tuple[str, ...]) -> PlainValidator:
    """Return a pydantic validator for the setting `slot`, which is one of `names` or a plugin."""
    return PlainValidator(functools.partial(to_name, slot, names))


def _file(key: str) -> PlainValidator:
    """Return a pydantic validator that reads the array file named by the setting `key`."""
    return PlainValidator(lambda value: ArrayFile.read(key, value))


def floor_times(factor: Decimal, size: int) -> int:
    """Return ⌊factor · size⌋ in exact arithmetic, so that 2.3 × 100 gives 230 and not 229."""
    return math.floor(Fraction(factor) * size)


def _to_units(value: object, d: int, key: str, whole: bool = True) -> object:
    """Convert a width that is written as a share of d, like "0.5d", to a number of hidden units.

    Any other value is returned unchanged. `key` names the setting in errors. Unless the number must
    be `whole`, it is not rounded down.
    """
    match = isinstance(value, str) and re.fullmatch(r"([^a-df-z]*?)[ *]*d", value.strip().lower())
    if not match:
        return value
    try:
        share = to_decimal(match[1] or 1)
    except ValueError:
        raise QsweepError(f"{key}: must be a number, or like 0.5d (got {value!r})") from None
    if not whole:
        return float(share * d)
    if (units := floor_times(share, d)) < 1:
        left = "hidden unit" if key in ("m", "m_star") else "whole number"
        raise QsweepError(f"{key}: {value} leaves no {left} at d = {d}")
    return units


def with_shares_of(d: int, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return raw settings in which plugins' keys that are written like "0.5d" have become numbers.

    The number is rounded down, unless the key is a float. A key that takes text keeps its text.

    Args:
        d: The dimension.
        values: The settings as the user gave them.
    """
    keys = all_keys() | keys_named(values, SLOTS)
    return dict(values) | {
        name: _to_units(values[name], d, name, whole=keys[name].kind is not float)
        for name in values.keys() & keys.keys()
        if keys[name].kind in (None, int, float)
    }


def _to_spectrum(value: object) -> tuple[float, ...] | None:
    """Validate the setting `spectrum`, and return its eigenvalues in descending order, or None."""
    if value is None:
        return None
    eigenvalues = sorted(map(to_real, to_list(value)), reverse=True)
    if eigenvalues[-1] < 0:
        raise ValueError("has a negative eigenvalue, so the teacher is not positive semidefinite")
    if not 1e-12 <= eigenvalues[-1] <= eigenvalues[0] <= 1e12:
        raise ValueError("must list only the non-zero eigenvalues, each from 1e-12 to 1e12")
    return tuple(eigenvalues)


def _check_start(init: str | PluginUse, sensing: str | PluginUse) -> None:
    """Raise a ValueError if `init` is a spectral start that the sensing's labels cannot give."""
    if init == "spectral" and "link" in getattr(sensing, "traits", ()):
        raise ValueError(
            f"init: spectral is for a sensing with no link, not {sensing}; use gaussian"
        )
    if init == "optimal-spectral" and sensing != RANK_ONE:
        raise ValueError(f"init: {init} is for {RANK_ONE} labels, which are positive; use spectral")


def _check_complex(sensing: object, inputs: object, *real_only: str) -> None:
    """Raise a ValueError that names the first setting with no complex form, if there is one."""
    refused = [f"sensing: {sensing}"] * (sensing != RANK_ONE) + list(real_only)
    refused += [f"inputs: {inputs}"] * (inputs not in ("gaussian", "sphere"))
    if refused:
        raise ValueError(f"{refused[0]} is for real signals, and has no form with field: complex")


class Model(Section):
    """The config's `model` section: how the teacher, the data and the initial student are drawn."""

    teacher: Annotated[str | PluginUse, one_of("teacher", TEACHERS)] = Field(
        default="gaussian",
        description="How the teacher's matrix A* is drawn. `gaussian`: A* = (1/m*) Σ wwᵀ, over m* "
        "hidden units w ~ N(0, I). `orthonormal`: the projector on a random subspace of "
        "dimension min(m*, d)",
    )
    teacher_scale: Real = Field(
        default=1.0,
        ge=1e-12,
        le=1e12,
        description="A factor that multiplies the teacher's matrix A*",
    )
    spectrum: Annotated[tuple[float, ...] | None, BeforeValidator(_to_spectrum)] = Field(
        default=None,
        description="The non-zero eigenvalues of the teacher's matrix, as a list of min(m*, d) "
        "numbers. In a config, a list of such lists compares several spectra",
    )
    spectrum_exponent: Annotated[Real, Field(ge=0, le=10)] | None = Field(
        default=None,
        description="The exponent γ of a power law for the teacher's eigenvalues: the i-th is "
        "proportional to i^−γ. Their sum is d for the `gaussian` teacher, and min(m*, d) for the "
        "`orthonormal` one",
    )
    inputs: Annotated[str | PluginUse, one_of("inputs", DISTRIBUTIONS)] = Field(
        default="gaussian",
        description="The distribution of the inputs x: `gaussian`, `rademacher` (each entry is "
        "±1) or `sphere` (uniform on the sphere of radius √d)",
    )
    label_noise: Real = Field(
        default=0.0,
        ge=0,
        le=1e12,
        description="The standard deviation of the Gaussian noise that is added to each label",
    )
    m: Width | None = Field(
        default=None,
        description="The student's width m, which is its number of hidden units. If left out, it "
        "is d",
    )
    init: Annotated[str | PluginUse, one_of("init", INITS)] = Field(
        default="identity",
        description="How the student's matrix A starts. `identity`: A = I, or a projector of rank "
        "m if m < d. `gaussian`: each hidden unit is drawn from N(0, I). `spectral`: from the "
        "top eigenvectors of Σ y·xxᵀ, over the inputs x and labels y. `optimal-spectral`: "
        "likewise, with [transformed labels](../science/landscape.md#starts). `warm`: partly "
        "aligned with the teacher, by `init_overlap`",
    )
    init_scale: Real = Field(
        default=1.0,
        ge=1e-100,
        le=1e12,
        description="A factor that multiplies the student's starting matrix",
    )
    sensing: Annotated[str | PluginUse, PlainValidator(to_sensing)] = Field(
        default=RANK_ONE,
        description="What one sample measures of a matrix A. `rank-one`: xᵀAx, for an input x. "
        "`centred`: xᵀAx − tr A. `goe`: tr ZA, for a symmetric Gaussian matrix Z",
    )
    starts: Whole = Field(
        default=1,
        ge=1,
        le=10_000,
        description="The number of students to train on the same data. If it is above 1, each has "
        "its own random start, Gaussian by default, and the run reports their mean",
    )
    covariance_exponent: Real = Field(
        default=0.0,
        ge=0,
        le=10,
        description="The exponent β of a power law for the inputs' variances: that of the i-th "
        "coordinate is proportional to i^−β, and their mean is 1",
    )
    delta: Annotated[Real, Field(ge=0, le=1e12)] | None = Field(
        default=None,
        description="The variance of the label noise divided by d, written Δ. Give it in place of "
        "`label_noise`, which is then √(d·Δ)",
    )
    teacher_norm: Annotated[Literal["trace", "frobenius"], Choice] = Field(
        default="trace",
        description="How the teacher's matrix A* is normalised, before `teacher_scale` multiplies "
        "it. `trace` leaves it as it is drawn, and `frobenius` makes tr A*² = d",
    )
    teacher_file: Annotated[ArrayFile | None, _file("teacher_file")] = Field(
        default=None,
        description="A file with your own teacher's matrix A*, or with a stack of K such "
        "matrices, of which seed s takes number s mod K",
    )
    inputs_file: Annotated[ArrayFile | None, _file("inputs_file")] = Field(
        default=None,
        description="A file with your own inputs, one in each row. Each seed shuffles the rows, "
        "and trains on the first n",
    )

    init_overlap: Annotated[Real, Field(ge=0, le=1)] | None = Field(
        default=None,
        description="For `init: warm`, the cosine of the angle between each starting hidden unit "
        "and the subspace that the teacher's units span",
    )

    field: Annotated[Literal["real", "complex"], Choice] = Field(
        default="real",
        description="Whether the inputs and the weights are `real` or "
        "[`complex`](../science/phase-retrieval.md). With `complex`, an input is x ~ CN(0, I), its "
        "label is xᴴAx, and d, m, m* and α count complex numbers",
    )

    @model_validator(mode="before")
    @classmethod
    def _bind_plugins(cls, values: object) -> object:
        """Replace each plugin's name and keys in the raw settings with a `PluginUse`."""
        return bind(values, Model.model_fields)

    @model_validator(mode="after")
    def _has_complex_form(self) -> Self:
        """Refuse a setting that has no complex form together with `field: complex`."""
        if self.field == COMPLEX:
            real_only = [key for key in FILE_KEYS if getattr(self, key)]
            real_only += [f"teacher: {self.teacher}"] * isinstance(self.teacher, PluginUse)
            _check_complex(self.sensing, self.inputs, *real_only)
        return self

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        """Refuse conflicting settings of the spectrum, the inputs, the sensing and the starts."""
        if self.spectrum is not None and self.spectrum_exponent is not None:
            raise ValueError("give spectrum or spectrum_exponent, not both")
        if not self.operator.takes_vectors and self.inputs != "gaussian":
            raise ValueError(
                f"{self.sensing} sensing draws its own samples: no {self.inputs} inputs; use "
                "rank-one or centred sensing"
            )
        if not self.operator.takes_vectors and self.covariance_exponent:
            raise ValueError(
                f"{self.sensing} sensing has no input vectors to give a covariance_exponent; use "
                "rank-one or centred sensing"
            )
        if self.starts > 1 and not (
            self.init in ("gaussian", "warm") or isinstance(self.init, PluginUse)
        ):
            raise ValueError(f"with init: {self.init} all starts would be the same; use gaussian")
        return self

    @model_validator(mode="after")
    def _start_is_defined(self) -> Self:
        """Refuse an `init` that does not go with `init_overlap` or with the sensing."""
        if (self.init == "warm") != (self.init_overlap is not None):
            raise ValueError("init: warm and init_overlap go together; give both or neither")
        _check_start(self.init, self.sensing)
        return self

    @model_validator(mode="after")
    def _one_source_each(self) -> Self:
        """Refuse a custom teacher or custom inputs together with a setting that they replace."""
        if self.teacher_file and self.teacher != "gaussian":
            raise ValueError("give teacher or teacher_file, not both")
        if self.inputs_file and self.inputs != "gaussian":
            raise ValueError("give inputs or inputs_file, not both")
        if self.has_custom_teacher and not (self.spectrum is self.spectrum_exponent is None):
            raise ValueError("a teacher of your own has its own spectrum; give none")
        if self.has_custom_inputs and not (
            self.sensing in OPERATORS and self.operator.takes_vectors
        ):
            raise ValueError(f"inputs of your own are for rank-one or centred, not {self.sensing}")
        return self

    @property
    def has_custom_teacher(self) -> bool:
        """Whether the teacher comes from a user's file or plugin."""
        return bool(self.teacher_file) or isinstance(self.teacher, PluginUse)

    @property
    def has_custom_inputs(self) -> bool:
        """Whether the input vectors come from a user's file or plugin."""
        return bool(self.inputs_file) or isinstance(self.inputs, PluginUse)

    @property
    def has_custom_samples(self) -> bool:
        """Whether the samples come from a user's inputs or from a user's sensing."""
        return self.has_custom_inputs or self.sensing not in OPERATORS

    @property
    def wishart(self) -> bool:
        """Whether the teacher is the plain Wishart matrix (1/m*) Σ wwᵀ, up to `teacher_scale`."""
        shaped = self.spectrum or self.spectrum_exponent is not None or self.has_custom_teacher
        return (self.teacher, self.teacher_norm) == ("gaussian", "trace") and not shaped

    @property
    def isotropic(self) -> bool:
        """Whether the samples are built-in real Gaussian ones, with no covariance other than I."""
        return (self.inputs, self.field) == ("gaussian", "real") and not (
            self.covariance_exponent or self.has_custom_samples
        )

    @property
    def operator(self) -> type[Sensing]:
        """The class of the sensing operator."""
        if self.field == COMPLEX:
            return ComplexRankOne
        if not isinstance(self.sensing, PluginUse):
            return RankTwo if self.sensing == RANK_TWO else OPERATORS[self.sensing]
        return Sensing if self.sensing.kind == REGISTERED else PluginSensing

    @property
    def has_weights_methods(self) -> bool:
        """Whether the sensing works on the weights alone in NumPy, with no d × d matrix."""
        return self.sensing == RANK_TWO or "measure_weights" in getattr(self.sensing, "traits", ())

    @property
    def is_blind(self) -> bool:
        """Whether a study has found that a user's sensing misses an unknown part of the matrix."""
        return "blind" in getattr(self.sensing, "traits", ())

    def estimated_on(self) -> str | None:
        """Name the samples on which the population loss is estimated; None if it has a formula."""
        if self.inputs_file:
            return "held-out rows"
        drawn = isinstance(self.sensing, PluginUse) and self.sensing.kind != REGISTERED
        unscored = drawn and "population_loss" not in getattr(self.sensing, "traits", ())
        return "fresh samples" if self.has_custom_inputs or unscored else None

    def why_no_certificate(self) -> str | None:
        """Return why a study computes no uniqueness certificates for this model, or None."""
        if self.sensing != RANK_ONE:
            return f"certificates are for {RANK_ONE} sensing, not {self.sensing}"
        if self.has_custom_teacher or self.has_custom_inputs:
            return "a study certifies only qsweep's own teachers and input laws"
        return self.why_no_unique_fit()

    def why_no_unique_fit(self) -> str | None:
        """Return why no amount of data makes the teacher the only exact fit, or None."""
        if self.label_noise:
            return "with label noise the teacher does not fit the data"
        return self.blind_spot()

    def blind_spot(self) -> str | None:
        """Return a sentence on the part of the student A that no sample measures, or None."""
        if self.inputs == "rademacher":
            return "Rademacher inputs see the diagonal of A only through its trace"
        if self.inputs == "sphere" and self.operator.zero_mean:
            return "centred inputs on the sphere do not see the trace of A"
        return None


# The model settings that an `Ensemble` keeps. It converts `delta` to `label_noise`.
MODEL_NAMES = [name for name in Model.model_fields if name != "delta"]


class _Terms(Section):
    """The settings that are parsed first, because `Ensemble` derives other settings from them."""

    d: Dimension
    starts: Whole = 1
    delta: Annotated[Real, Field(ge=0)] | None = None
    label_noise: Real = 0.0


class Ensemble(Model):
    """A model with its dimension d and teacher width m*. With n and a seed, it fixes a problem."""

    d: Dimension
    m_star: Width

    @model_validator(mode="before")
    @classmethod
    def _resolve_derived(cls, values: object) -> object:
        """Resolve the raw settings that depend on others, so that equal runs have equal settings.

        A width like "0.5d" becomes a number, `delta` becomes `label_noise`, and several starts make
        "gaussian" the default `init`.
        """
        if not isinstance(values, dict):
            return values
        terms = _Terms.parse({key: values[key] for key in values.keys() & _Terms.model_fields})
        widths = values.keys() & {"m", "m_star"}
        values = with_shares_of(terms.d, values)
        values |= {key: _to_units(values[key], terms.d, key) for key in widths}
        if terms.delta is not None:
            if terms.label_noise:
                raise ValueError("give label_noise or delta, not both")
            values |= {"label_noise": math.sqrt(terms.d * terms.delta), "delta": None}
        return ({"init": "gaussian"} if terms.starts > 1 else {}) | values

    @property
    def noise_per_d(self) -> float:
        """The label noise's variance over d, Δ, rounded so that it equals a given `delta`."""
        return float(f"{self.label_noise**2 / self.d:.14g}")

    @property
    def columns(self) -> int:
        """The count of real numbers in a sample: d, 2d if it is complex, or d(d+1)/2 with goe."""
        return self.entries if self.operator.dense else self.d * (1 + (self.field == COMPLEX))

    @property
    def entries(self) -> int:
        """The count of real numbers that determine a symmetric or a Hermitian d × d matrix."""
        return self.d**2 if self.field == COMPLEX else self.d * (self.d + 1) // 2

    @property
    def rank(self) -> int:
        """The rank of a built-in teacher, min(m*, d)."""
        return min(self.m_star, self.d)

    @property
    def width(self) -> int:
        """The student's number of hidden units: m, or d if m is not set."""
        return self.d if self.m is None else self.m

    @model_validator(mode="after")
    def _warm_has_room(self) -> Self:
        """Refuse a warm start that needs directions outside the range of a full-rank teacher."""
        full = self.rank == self.d and not self.has_custom_teacher
        if self.init == "warm" and full and self.init_overlap != 1:
            raise ValueError("init: warm needs m_star below d, or every unit is in the range")
        return self

    @model_validator(mode="after")
    def _files_fit(self) -> Self:
        """Refuse a `teacher_file` or an `inputs_file` whose dimension is not d."""
        for key in FILE_KEYS:
            if (file := getattr(self, key)) and file.shape[-1] != self.d:
                raise ValueError(f"{key}: {file} is for d = {file.shape[-1]}, and d is {self.d}")
        return self

    @property
    def most_samples(self) -> int:
        """The largest number of training samples allowed, which an `inputs_file` may limit."""
        return self.inputs_file.shape[0] - LEAST_HELD_OUT if self.inputs_file else MAX_SAMPLES

    def check_size(self, n: int) -> None:
        """Raise an error if the `inputs_file` has too few rows to train on n and hold some out."""
        if self.inputs_file and n > self.most_samples:
            rows = self.inputs_file.shape[0]
            raise QsweepError(
                f"inputs_file: {self.inputs_file} has {rows:,} rows, too few for n = {n:,}; at "
                f"least {LEAST_HELD_OUT} must be left over, to score the student"
            )

    @model_validator(mode="after")
    def _spectrum_fits(self) -> Self:
        """Refuse a `spectrum` whose length is not the teacher's rank."""
        if self.spectrum is not None and len(self.spectrum) != self.rank:
            raise ValueError(
                f"spectrum has {len(self.spectrum)} eigenvalues, but a teacher with "
                f"d = {self.d} and m_star = {self.m_star} has {self.rank}"
            )
        return self


class Draw(Section):
    """The number of samples and the seed, which select one instance of an ensemble."""

    n: Samples
    seed: Seed


def _to_operator(value: object) -> str | PluginUse:
    """Return the name of a built-in sensing for a user's own arrays. A plugin is refused."""
    if find("sensing", value):
        raise ValueError("is a plugin, which draws its own samples; use Instance.draw")
    return to_sensing(value)


class ArraySettings(Section):
    """The settings that `Instance(...)` takes along with a user's own arrays."""

    distribution: Distribution
    sensing: Annotated[str, BeforeValidator(_to_operator)]
    init: Annotated[Init, Choice]
    m: Width | None
    seed: Seed
    field: Literal["real", "complex"]

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        """Refuse a distribution or an `init` that does not go with the sensing."""
        if not OPERATORS[self.sensing].takes_vectors and self.distribution != "gaussian":
            raise ValueError(f"with {self.sensing} sensing, the distribution must be gaussian")
        _check_start(self.init, self.sensing)
        if self.field == COMPLEX:
            _check_complex(self.sensing, self.distribution)
        return self

    def ensemble(self, d: int) -> Ensemble:
        """Return a partial `Ensemble` in dimension d, enough to draw initial weights and batches.

        It is not validated, so the limit on d does not apply, and its `m_star` is a placeholder.
        """
        shared = self.model_dump(include={"sensing", "init", "m", "field"})
        return Ensemble.model_construct(d=d, m_star=1, inputs=self.distribution, **shared)


TINY_D = 6  # the dimension at which users' plugins are first tried


def at_dimension(ensemble: Ensemble, d: int) -> Ensemble:
    """Return the ensemble shrunk to dimension d, or unchanged if it is no larger than that.

    The widths shrink in proportion, rounded up. An explicit spectrum and array files fit only the
    original dimension, so random draws replace them.
    """
    if d >= ensemble.d:
        return ensemble
    widths = {"m_star": ensemble.m_star, "m": ensemble.width}
    sizes = {name: -(-width * d // ensemble.d) for name, width in widths.items()}
    fixed = dict.fromkeys(["spectrum", "teacher_file", "inputs_file"])
    return ensemble.model_copy(update={"d": d, **sizes, **fixed})
