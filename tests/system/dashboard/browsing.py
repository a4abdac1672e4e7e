"""What a visitor does on any page."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b> & ${1+1}"


def enter(page, token):
    page.get_by_label("Token").fill(token)
    button(page, "Sign in").click()


def visit(page, user, address=""):
    page.goto(f"{user.url}/#/{address}")
    enter(page, user.token)
    expect(button(page, "Sign out")).to_be_visible()


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()


def tile(page, name):
    return page.get_by_role("group", name=name, exact=True)


def notice(page, title):
    return page.get_by_role("status").filter(has_text=title)


def hidden_columns(page):
    """The headings of each table that is wider than its card."""
    return page.evaluate("""
        [...document.querySelectorAll(".scroll")]
            .filter((box) => box.scrollWidth > box.clientWidth)
            .map((box) => box.querySelector("thead").innerText)
    """)
