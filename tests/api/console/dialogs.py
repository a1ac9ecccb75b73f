"""Answering the console's questions."""

from tests.api.console.acts import button


def give(page, title, key):
    page.get_by_role("dialog", name=title).get_by_label(title).fill(key)
    page.keyboard.press("Enter")


def choose(page, question, answer):
    button(page.get_by_role("dialog", name=question), answer).click()
