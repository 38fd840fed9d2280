"""A reward model's card: how to run the export, what it leaves to the caller, and the audit."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from rewardsmith.backend.text.revisions import HUB_ID, split_revision
from rewardsmith.core.formatting import printable
from rewardsmith.core.results import Finding, span
from rewardsmith.serve.export.source import Source

_MARKDOWN = re.compile(r"[\\`*_\[\]<>|&~$]|(?<=\w):(?=//)")


def render(template: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, "."),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"text": _escape_markdown, "figure": _figure}
    return templates.get_template(template).render(**values)


def base_model_name(model: str) -> tuple[str, bool]:
    """A model's name, and whether it is on the Hub. A local path may reveal private details."""
    name, _ = split_revision(model)
    on_hub = bool(HUB_ID.fullmatch(name)) and not Path(name).exists()
    return name if on_hub else Path(name).name, on_hub


def card(source: Source, kind: str, findings: Sequence[Finding], difference: float) -> str:
    name = source.manifest.base_model if source.manifest else source.name.partition("#")[0]
    base, on_hub = base_model_name(name)
    return render(
        "card.md.jinja",
        source=source,
        kind=kind,
        base=base,
        on_hub=on_hub,
        is_decoder=source.classifier.is_decoder,
        notes=[finding for finding in findings if finding.severity == "info"],
        difference=difference,
        audit=source.audit,
    )


def _escape_markdown(text: str) -> str:
    """Findings quote users' data, which must not become links or HTML, or reorder the page."""
    return _MARKDOWN.sub(r"\\\g<0>", printable(" ".join(text.split())))


def _figure(value: float | None, interval: tuple[float, float] | None = None) -> str:
    if value is None:
        return "not measured"
    return f"{value:.3f}" + (f" ({span(interval)})" if interval else "")


def caveats(source: Source, kind: str) -> Iterator[Finding]:
    if source.audit and source.audit.failed:
        yield Finding(
            code="audit_failed",
            severity="warn",
            message="This model failed its audit, and other trainers won't refuse it.",
            remedy="Read the findings in the model card before tuning a policy against it.",
        )
    if kind == "hf" and source.has_own_head:
        yield Finding(
            code="own_head",
            severity="info",
            message="Transformers has no classifier for this family, so the folder has a short "
            "Python file that defines one.",
            remedy="Load it with trust_remote_code=True. rewardsmith doesn't need that.",
        )
    if kind == "hf" and (source.manifest or source.label is not None):
        yield _left_out_of_logits(source)
    elif kind in ("onnx", "torch"):
        yield Finding(
            code="length_unchecked",
            severity="info",
            message="The score output is the same as the source's score, but the graph "
            f"doesn't refuse an input of over {source.encoder.max_length} tokens.",
            remedy="Leave such inputs unscored. Don't truncate them.",
        )


def _left_out_of_logits(source: Source) -> Finding:
    scale = source.members[0].normalisation
    if source.aggregate:
        lost = "loads one member at a time, without normalisation or aggregation"
        remedy = (
            "Normalise each logit by the mean and std in its member's rewardsmith.json, then "
            f"take the {source.aggregate}. The onnx and torch formats do both."
        )
    elif source.label is not None:
        lost = "gives a logit for each class"
        remedy = f"The score is the log-odds of class {source.label}."
    else:
        lost = "gives the raw logit, without normalisation"
        sign = "-" if scale.mean >= 0 else "+"
        remedy = f"The score is (logit {sign} {abs(scale.mean):.7g}) / {scale.std:.7g}."
    return Finding(
        code="not_carried", severity="info", message=f"Stock Transformers {lost}.", remedy=remedy
    )
