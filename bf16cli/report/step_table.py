"""A formula's steps as a table."""

from bf16cli.formats.printing import brief, rough
from bf16cli.report.records import FormulaStep, Steps, Subject
from bf16cli.report.screen import BAD, NOTICE, Cell, Screen, styled
from bf16cli.text import percent

# An expression longer than this refers to earlier steps by their numbers.
_LONG = 28


def _marks(step: FormulaStep, count: int) -> str:
    """All flags of a single element; of several, the most common one with its share."""
    shown = sorted(step.marks.items(), key=lambda flag: -flag[1])
    if count == 1:
        return ", ".join(flag for flag, _ in shown)
    return ", ".join(f"{flag} {percent(found / count)}" for flag, found in shown[:1])


def show_steps(screen: Screen, followed: Steps, subject: Subject) -> None:
    is_scalar = subject.count == 1
    rows: list[list[Cell]] = []
    operands = followed.operands or []
    steps = [*operands, *(followed.steps or ())]
    is_numbered = any(len(step.expression) > _LONG for step in steps)
    for number, step in enumerate(steps, 1 - len(operands)):
        text = step.short if len(step.expression) > _LONG else step.expression
        text = f"{step.label} = {text}" if step.label else text
        if is_numbered:
            # The operands come before step 1, and have no number.
            text = (f"#{number}" if number > 0 else "").ljust(4) + text
        if step.reference is not None and step.result is not None:
            numbers = [brief(step.reference), brief(step.result), rough(step.added_error)]
        else:
            numbers = [rough(step.added_ulp), rough(step.rel_error_mean), rough(step.rel_error_max)]
        name = styled(text, BAD if step.expression == followed.blame else "")
        rows.append([name, *numbers, styled(_marks(step, subject.count), NOTICE)])
    computed = "computed" if subject.compute == "fused" else subject.dtype
    header = ("f32", computed, "adds") if is_scalar else ("adds ULP", "mean rel", "max rel")
    screen.table(("step", *header, ""), rows, "lrrrl")
    screen.gap()
    rewrites = [("rewrite", f"{step.expression} → {step.cure}") for step in steps if step.cure]
    if followed.blame or rewrites:
        screen.facts([("most to blame", followed.blame) if followed.blame else None, *rewrites])
