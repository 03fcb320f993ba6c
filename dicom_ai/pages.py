"""The Jinja configuration that all HTML pages share."""

import jinja2


def create_template_environment(package: str) -> jinja2.Environment:
    """Return an environment for the `templates` directory of `package`. It escapes HTML and rejects undefined names."""
    return jinja2.Environment(
        loader=jinja2.PackageLoader(package),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
