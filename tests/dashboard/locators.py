"""Locators for the parts of the page that several tests look for."""


def cell(page, name, within="#map"):
    return page.locator(f'{within} .host[data-key="{name}"]')


def button(page, name):
    return page.get_by_role("button", name=name)
