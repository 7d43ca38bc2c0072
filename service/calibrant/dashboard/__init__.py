"""HTML pages and figures, rendered from reports alone, for the server and `replay --html`."""

from calibrant.dashboard.pages import (
    render_monitor_page,
    render_overview_page,
    render_sign_in_page,
    render_standalone_page,
    render_unavailable_page,
)

__all__ = [
    "render_monitor_page",
    "render_overview_page",
    "render_sign_in_page",
    "render_standalone_page",
    "render_unavailable_page",
]
