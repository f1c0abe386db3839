"""Read what Bokeh has drawn on a page, and where."""

import time

from playwright.sync_api import expect

_VIEW = "figure => Bokeh.index.roots.find(view => figure.contains(view.el))"
_TARGETS = """plot.renderers.filter(each => each.name === "target")"""


def on_panel(figure, body, *args, scroll=True):
    """Run a function's body, which has the panel's `view` and `plot`, once it is drawn."""
    if scroll:
        figure.scroll_into_view_if_needed()
    expect(figure).to_have_class("drawn", timeout=30_000)
    script = f"""async (figure, args) => {{
        const view = ({_VIEW})(figure), plot = view.model;
        await view.ready;
        await new Promise(requestAnimationFrame);
        {body}
    }}"""
    return figure.evaluate(script, args)


def panels(page, section="#curves-width"):
    return page.locator(f"{section} figure:visible").all()


def names_in(figure):
    """The names of the curves that the filters leave in a panel."""
    rows = "[...each.view.indices].map(row => each.data_source.get_array('name')[row])"
    return sorted(set(on_panel(figure, f"return {_TARGETS}.flatMap(each => {rows})")))


def drawn(page, section="#curves-width"):
    return [names_in(figure) for figure in panels(page, section)]


def marks(figure, glyph):
    """The number of marks of one type that a reader sees: "Patches", "MultiLine", "x" or "star"."""
    body = """return plot.renderers
        .filter(each => !each.name && [each.glyph.type, each.glyph.marker?.value].includes(args[0]))
        .reduce((count, each) => count + each.view.indices.count, 0)"""
    return on_panel(figure, body, glyph)


def limits(figure):
    return on_panel(figure, "return [plot.y_range.start, plot.y_range.end]")


def highlighted(figure):
    """The names of the curves that are selected in a panel."""
    rows = "[...each.data_source.selected.indices].map(i => each.data_source.get_array('name')[i])"
    return on_panel(figure, f"return {_TARGETS}.flatMap(each => {rows})")


def middle_of(figure, name, scroll=True):
    """In the window: the middle of a curve's last segment."""
    body = f"""const source = {_TARGETS}[0].data_source;
        const row = source.get_array("name").indexOf(args[0]);
        const middle = (key, scale) => {{
            const [a, b] = [...source.get_array(key)[row]].slice(-2).map(x => scale.compute(x));
            return (a + b) / 2;
        }};
        const box = view.el.getBoundingClientRect(), {{ x_scale, y_scale }} = view.frame;
        return [box.x + middle("xs", x_scale), box.y + middle("ys", y_scale)]"""
    return on_panel(figure, body, name, scroll=scroll)


def tap(press, x, y):
    """Press once. Bokeh takes a second press within 0.3 s for a double one."""
    time.sleep(0.35)
    press(x, y)


def has_red(figure):
    """Whether the panel's canvas has pixels of the page's red."""
    body = """const { canvas } = view.export("png");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((r, i) => i % 4 === 0 && r === 0xc4 && data[i + 1] === 0x16)"""
    return on_panel(figure, body)


def readout(page):
    return page.locator(".selecting .readout span").all_text_contents()


def tooltip(page):
    return page.locator(".bk-tooltip-content:visible")


def fits_window(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def is_in_window(element):
    box, window = element.bounding_box(), element.page.viewport_size
    return -1 <= box["y"] <= window["height"] + 1 - box["height"]
