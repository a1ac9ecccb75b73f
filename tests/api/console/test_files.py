from urllib.parse import urljoin

import pytest

BROWSER = {"accept": "text/html,application/xhtml+xml,*/*;q=0.8"}


def test_a_browser_gets_the_page_under_a_strict_policy(starters):
    response = starters.http.get("/", headers=BROWSER)
    policy = response.headers["content-security-policy"]
    assert '<section data-view="chat"' in response.text
    assert (policy.startswith("default-src 'none'"), "unsafe" in policy) == (True, False)
    assert "accept" in response.headers["vary"]


@pytest.mark.parametrize("path", ["/console", "/console/"])
def test_the_consoles_folder_leads_to_its_page_under_a_proxys_path_too(starters, path):
    location = starters.http.get(path, follow_redirects=False).headers["location"]
    assert urljoin(f"http://proxy/corral{path}", location) == "http://proxy/corral/"


def test_ollamas_clients_get_the_words_that_they_look_for(starters):
    assert starters.http.get("/").text == "Ollama is running"
    assert starters.http.head("/").status_code == 200


def test_a_file_is_sent_again_only_when_it_has_changed(starters):
    headers = starters.http.get("/console/main.js").headers
    assert ("javascript" in headers["content-type"], headers["cache-control"]) == (True, "no-cache")
    again = starters.http.get("/console/main.js", headers={"if-none-match": headers["etag"]})
    assert again.status_code == 304


@pytest.mark.parametrize("path", ["absent.js", "chat", "%2e%2e/routes.py", "a%00", "a" * 5000])
def test_nothing_else_is_served(starters, path):
    assert starters.http.get(f"/console/{path}").status_code == 404
