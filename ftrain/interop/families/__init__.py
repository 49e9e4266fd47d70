"""The Hugging Face format of each model family. Each family's file defines a `Form`, and is imported automatically."""

from importlib import import_module
from pkgutil import iter_modules

from ftrain.core.errors import UserError
from ftrain.interop.families.base import FORMS, Form
from ftrain.models import Transformer

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def form_named(model_type: object, source: str) -> Form:
    """Returns the form that reads a config.json with this `model_type`."""
    known = {name: form for form in FORMS for name in form.defaults}
    if not isinstance(model_type, str) or model_type not in known:
        raise UserError(f"{source} is a {model_type!r} model. ftrain reads {', '.join(sorted(known))}.")
    return known[model_type]


def form_of(config: Transformer) -> Form:
    """Returns the form in which a model is written."""
    if (form := next((form for form in FORMS if type(config) is form.family), None)) is None:
        raise UserError(f"The family {type(config).__name__} has no Hugging Face form. Add one to interop/families.")
    return form
