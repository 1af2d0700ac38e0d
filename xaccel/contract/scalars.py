"""What a step's scalar is a mean over, worked out from the operations that made it.

A backend follows those operations, and asks these functions for the `Form` of each result.
`Scalars.weigh` then gives the scalar its weight in an update.
"""

from __future__ import annotations

from typing import NamedTuple

from xaccel.contract.capabilities import FEATURES
from xaccel.contract.metrics import Average, MetricValue, Sum, Total
from xaccel.contract.running_step import running
from xaccel.contract.types import Tensor
from xaccel.errors import ConfigError


class Term(NamedTuple):
    """One mean within a scalar.

    Attributes:
        length: equal for two means whose counts are in proportion: the length of the first axis
            of what was averaged, or else the divisor.
        from_data: whether the count comes from values, such as a mask's, and not from a shape.
        mask: the boolean index that selected what was averaged, if one did.
        is_count: False for a divisor that is no sum of the data, such as a standard deviation.
        targets: the address of its loss function's targets, and those, which keeps it taken.
    """

    divisor: Tensor
    length: Tensor
    from_data: bool = False
    mask: Tensor | None = None
    is_count: bool = True
    targets: tuple[int, Tensor] | None = None


class Form(NamedTuple):
    """For backends: how a tensor depends on the samples of its micro-batch.

    Attributes:
        kind: one of these.
            `"constant"`: not at all, like a number or a penalty on the weights.
            `"values"`: it has values for each sample. With a term, a mask has selected them.
            `"shares"`: values that were divided by a count, so that their sum is a mean.
            `"sum"`: a sum over the samples.
            `"mean"`: one mean over them, or several added up.
            `"at least"`: a sum, which is its term, kept above zero so that it can be a divisor.
            `"inverse"`: a number over a sum, which is its term, so that it divides as a factor.
            `"other"`: in any other way.
        penalty: the constant part of a sum.
        looped: for means that were added up from zero, as in a loop: what they have then been
            divided by, or else 0.
        by_numbers: for a mean, whether it is a sum that only numbers have divided so far.
    """

    kind: str
    terms: tuple[Term, ...] = ()
    penalty: Tensor | None = None
    looped: int | None = None
    by_numbers: bool = False


CONSTANT, VALUES, SUM, OTHER = Form("constant"), Form("values"), Form("sum"), Form("other")


def mean_over(count: Tensor, length: Tensor, from_data: bool = False) -> Form:
    return Form("mean", (Term(count, length, from_data),))


def selected(mask: Tensor, length: Tensor) -> Form:
    """As in `values[mask]`, whose first axis has that `length`."""
    return Form("values", (Term(1, length, True, mask),))


def of_any_function(operands: list[Form], *, is_scalar: bool) -> Form:
    """The result of an operation that is not one of those below."""
    kinds = [each.kind for each in operands if each.kind != "constant"]
    if not kinds:
        return CONSTANT
    if is_scalar or not ("values" in kinds or "shares" in kinds):
        return OTHER
    selections = [each for each in operands if each.kind == "values" and each.terms]
    return selections[0] if selections else VALUES


def summed(form: Form) -> Form:
    """The sum of all its elements."""
    if form.kind == "shares":
        return Form("mean", form.terms, by_numbers=not form.terms[0].from_data)
    return SUM if form.kind == "values" else form


def averaged(form: Form, count: Tensor, length: Tensor) -> Form:
    """The mean of `count` of its elements, among them all of its first axis, of that `length`."""
    if form.kind == "constant":
        return CONSTANT
    if form.looped == 0:
        return Form("mean", form.terms, None, count)
    if form.kind == "shares":
        term = form.terms[0]
        return (
            Form("mean", (term,)) if term.from_data and term.is_count else mean_over(count, length)
        )
    if len(form.terms) == 1 and form.kind in ("mean", "values"):
        term = form.terms[0]
        return Form("mean", (Term(term.divisor * count, term.length, term.from_data, term.mask),))
    return mean_over(count, length) if form.kind in ("values", "sum") else form


def chosen(branches: list[Form], *, is_scalar: bool) -> Form | None:
    """As in `where(count > 0, total / count, 0)`. None if it is like any other function."""
    forms = [form for form in branches if form.kind != "constant"]
    if len(forms) != 1:
        return None
    if is_scalar:
        return forms[0] if forms[0].kind in ("mean", "inverse") else None
    return Form("shares", forms[0].terms) if _divides_by_data(forms[0]) else None


def _divides_by_data(form: Form) -> bool:
    return form.kind in ("shares", "inverse") and form.terms[0].from_data


def stacked(forms: list[Form]) -> Form:
    """Scalars, made into an array that is about to be added up or averaged."""
    kinds = {form.kind for form in forms}
    if kinds == {"mean"}:
        return Form("mean", tuple(term for form in forms for term in form.terms), None, 0)
    return VALUES if kinds == {"sum"} else of_any_function(forms, is_scalar=True)


def added(one: Form, other: Form, values: tuple[Tensor, Tensor], sign: int = 1) -> Form:
    """`one + sign * other`. Only a constant's value is used, and None stands for zero."""
    kinds = {one.kind, other.kind} - {"constant"}
    if kinds == {"mean"}:
        looped = other.looped if one.looped is None else one.looped
        if looped is None and (_is_zero(one, values[0]) or _is_zero(other, values[1])):
            looped = 0
        return Form("mean", one.terms + other.terms, None, looped)
    if kinds != {"sum"}:
        return of_any_function([one, other], is_scalar=False)
    first = values[0] if one.kind == "constant" else one.penalty
    second = values[1] if other.kind == "constant" else other.penalty
    if second is None:
        return Form("sum", (), first)
    return Form("sum", (), sign * second if first is None else first + sign * second)


def _is_zero(form: Form, value: Tensor) -> bool:
    return form.kind == "constant" and value is None


def multiplied(one: Form, other: Form, values: tuple[Tensor, Tensor]) -> Form:
    for form, factor, value in ((one, other, values[1]), (other, one, values[0])):
        if factor.kind == "constant":
            return form if form.penalty is None else Form("sum", (), form.penalty * value)
        if factor.kind == "values" and _divides_by_data(form):
            return Form("shares", form.terms)
        if factor.kind == "sum" and factor.penalty is None and form.kind == "inverse":
            return Form("mean", form.terms)
    return of_any_function([one, other], is_scalar=False)


def divided(form: Form, by: Form, divisor: Term) -> Form:
    """`form` over a scalar: a constant, or one that no gradient passes through."""
    is_number, is_sum = by.kind == "constant", by.kind in ("sum", "at least")
    by_one_mean = by.kind == "mean" and len(by.terms) == 1
    if form.kind == "sum" and form.penalty is None:
        return Form("mean", (divisor,), by_numbers=is_number)
    if form.kind == "values" and by_one_mean:  # As in mask / mean(mask).
        count = by.terms[0].divisor * divisor.divisor
        return Form("shares", (Term(count, count, True),))
    if form.kind == "values":
        term = Term(divisor.divisor, divisor.length, divisor.from_data, is_count=is_sum)
        return Form("shares", (term,))
    if form.kind == "constant" and is_sum:
        return Form("inverse", (divisor,))
    if form.looped == 0 and is_sum:  # As in sum(losses * weights) / sum(weights).
        return Form("mean", (divisor,))
    if form.looped == 0 and is_number and not divisor.from_data:
        return Form("mean", form.terms, None, divisor.divisor)
    if form.by_numbers and is_number:  # As in total / rows / columns.
        term = form.terms[0]
        term = Term(
            term.divisor * divisor.divisor, term.length, term.from_data, None, term.is_count
        )
        return Form("mean", (term,), by_numbers=True)
    if is_number and form.penalty is None:
        return form
    if (form.by_numbers and is_sum) or (
        form.kind == "mean" and len(form.terms) == 1 and by_one_mean
    ):
        count = form.terms[0].divisor * divisor.divisor  # As in mean(x * mask) / mean(mask).
        return mean_over(count, count, True)
    return VALUES if form.kind == "shares" else OTHER


def is_only_scaled(form: Form, *, is_learnt: bool) -> bool:
    """Whether dividing it by a constant tensor leaves its form as it is."""
    if form.kind == "values" or form.by_numbers:
        return is_learnt
    return form.kind != "sum"


class Scalars:
    """For backends: what is known of the scalars from one call of a user's function.

    This base class knows nothing, so that each is a mean over the rows.

    Attributes:
        first_count: that of the first of the framework's loss functions that was called.
        first_loss: that function's name, its first argument, and the class index that it ignored.
    """

    first_count: Tensor | None = None
    first_loss: tuple[str, Tensor, int | None] | None = None

    def form(self, value: Tensor) -> Form:
        """The form of something that the function returned."""
        return OTHER

    def must_follow(self, value: Tensor) -> bool:
        """After `form`: False if `Arithmetic.unfollowed` would have found the form too."""
        return True

    def if_equal(self, lengths: list[Tensor], masks: list[Tensor], otherwise: Tensor) -> Tensor:
        """The first of `lengths` if all are equal, and all `masks`. Override it for tensors."""
        return lengths[0] if all(each == lengths[0] for each in lengths) else otherwise

    def weigh(self, form: Form, value: Tensor, rows: Tensor, *, is_loss: bool) -> MetricValue:
        """The scalar `value` with its count."""
        if form.kind == "sum":
            return Total(value) if is_loss else Sum(value)
        terms = form.terms if form.kind == "mean" else ()
        if form.looped and _is_loop_over_rows(form, rows):
            return Average(value, rows)
        if len(terms) == 1:
            return Average(value, terms[0].divisor)
        if is_loss and self.first_count is not None:
            return Average(value, self.first_count)
        if len({term.from_data for term in terms}) == 1:
            masks = [term.mask for term in terms if term.mask is not None]
            return Average(value, self.if_equal([term.length for term in terms], masks, rows))
        return Average(value, rows)


class UnfollowedScalars(Scalars):
    """Those of a backend that lacks `scalar_weights`."""

    def weigh(self, form: Form, value: Tensor, rows: Tensor, *, is_loss: bool) -> MetricValue:
        if is_loss and running.micro_batches:
            raise ConfigError("This backend has no {}. {}".format(*FEATURES["scalar_weights"]))
        return Average(value, rows)


def _is_loop_over_rows(form: Form, rows: Tensor) -> bool:
    """As in `sum(loss(x) for x in batch) / len(batch)`, and not in such a mean over heads."""
    if hasattr(rows, "shape") or form.looped != rows or len(form.terms) % rows:
        return False
    places = {term.targets and term.targets[0] for term in form.terms}
    if rows > 1 and len(places) == 1 and None not in places:
        return False
    lengths = [term.length for term in form.terms if not hasattr(term.length, "shape")]
    return rows == 1 or lengths != [rows] * len(form.terms)
