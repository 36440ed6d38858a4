"""One rule blanks secrets."""

import pytest

from puretune.privacy import redacted


@pytest.mark.parametrize(
    "line",
    [
        'JUDGE_TOKEN = "swordfish"',
        'judge_key: str = "p@ss swordfish"',
        "export OPENAI_API_KEY=swordfish",
        "  client_secret: swordfish",
        'os.environ["DB_PASSWORD"] = "swordfish"',
        'headers = {"Authorization": "Basic swordfish"}',
        "curl -H 'Authorization: Bearer swordfish'",
        "judge --api-key swordfish",
        "OpenAI(apiKey='swordfish')",
        "postgres://me:swordfish@host/db",
        "use('sk-swordfish-aaaaaaaaaaaaaaaa')",
    ],
)
def test_a_secret_is_blanked(line):
    assert "swordfish" not in redacted(line) and "[redacted]" in redacted(line)


def test_code_about_tokens_and_keys_stays():
    code = "eos_token = '<|im_end|>'\ntoken = tokens[0]\napi_key = os.getenv(name)\nsorted(rows, key=length)\n"
    assert redacted(code) == code


def test_options_lose_their_secrets_by_name_and_so_does_a_text_that_repeats_one():
    options = {"custom": {"api_key": "abc", "secrets": {"judge": "swordfish"}, "note": "abcd"}, "max_new_tokens": 3}
    blanked = {"api_key": "[redacted]", "secrets": {"judge": "[redacted]"}, "note": "abcd"}
    assert redacted(options) == {"custom": blanked, "max_new_tokens": 3}
    assert redacted(["--judge", "swordfish"], options) == ["--judge", "[redacted]"]
