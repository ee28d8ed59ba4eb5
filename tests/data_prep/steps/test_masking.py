import pytest

from benchmarks.masking import changes_in_code, shares_found
from data_prep.steps.transforms.private import mask

# Put together here, so that no scanner takes this file for a leak.
RANDOM = "".join(reversed("q7Lw2XbT9mZk4Rv8Hs1Np6Yd"))
KEY_START, KEY_END = (f"-----{word} RSA PRIVATE" + " KEY-----" for word in ("BEGIN", "END"))
# It passes Luhn's check.
NUMBER = "4" + "1" * 15


@pytest.mark.parametrize(
    "code",
    [
        'tokenizer_name = "google/flan-t5-small"',
        'tokenizer = "meta-llama/Llama-3-8B-Instruct"',
        'token = "Qwen2-VL-72B-Instruct"',
        "run(tokenizer=gpt2_tokenizer, pad_token=llama3_pad_value, token=hf_token_v2)",
        "max_tokens=base_len*1024",
        "from tools import hf_load_llama3_checkpoint_v2, hf_Qwen2VLForConditionalGeneration",
        '<div class="sk-estimator-doc-link-v2-fitted">',
        '"token2wav_config": Qwen2_5OmniToken2WavConfig,',
        "api_key: _AzureApiKeyT | None",
        "connect(password=db_password2, secret_key=s3_example_simple, passwd=sha256Digest)",
        'password = "DB_PASSWORD_V2"; secret_name = "prod-db-creds-v12"',
        f'token_hash = "{"9f86d081" * 4}"; key = "{RANDOM}"; nextToken = "{RANDOM}"',
        "static constexpr auto secret = kXxh3Secrets + AlgNum;",
        "arn:aws:secretsmanager:us-west-2:1:secret:MyDatabase-a1b2c3",
        f'pem = "{KEY_START}\\n" + body + "\\n{KEY_END}"',
        "scores = q@k.mT / d",
        "z = x@self.wq + h@layer.bn",
        "return probs@values.to",
        "out = norm(hidden@params.pe)",
        "f(a, x@model.net)",
        "+@pytest.mark.it",
        'source = "import app\\n@app.to"',
        "background: url(icon@2x.ai); npm i left-pad@1.3.in",
        "git clone git@github.com:org/repo.git; pip install git+ssh://deploy@host.org/org/repo",
        "scp model.pt admin@cluster.edu:/data; ssh -p 22 admin@cluster.edu",
        "https://user:password@proxy.com",
        'ciphers = ["aes256-gcm@openssh.com"]',
        "nvidia-cudnn==9.1.40.70",
        '__version__ = "10.3.77.104"; Chrome/91.0.100.124',
        'ED25519 = ObjectIdentifier("1.3.101.112")',
        '<path d="M12 6c2.45 0 4.71.2 7.29.64.47 1.78.71 3.58"/>',
        'ranges = ["130.176.0.0/18", "224.0.0.106"]',
        f"seed = {NUMBER}",
        f"rng = default_rng({NUMBER})",
        f"primes = [3, {NUMBER}, 5]",
        f"    {NUMBER},",
        f"#define LIMIT {NUMBER}",
        "411F 4111 1111 1111 1111 411A",
        "left = 900-300-1200",
        "phone on 2024-05-20 10",
        "+12 500 000 000",
        "Net: +12 483 117 902",
        "It rose by +34 612 345 678.",
        "+48 601 234 567 EUR",
        "+34 612 345 000, +1 234 567 890 123",
        "Phone sales 1 500 000 000",
        "Umsatz: 112.150.200.125 €",
        "The population changed by +1 234 567 890.",
        'token = "ERC20Token2024Standard"; token = "BEP20UpgradeableProxyV2"',
        "password_encryption = 'scram-sha-256'",
        'PASSWORD_SCHEME = "pbkdf2_sha256"; password_field = "new_password1"',
        'hash_password = "pbkdf2_sha256"',
        "imagePullSecret: gcr-json-key1\nexistingSecret: postgres-auth-v2",
        "this.password = newPassword2;",
        "Evaluate 900-450-2000.",
    ],
)
def test_code_stays_as_it_is(code):
    assert mask(code) == (code, {})


@pytest.mark.parametrize(
    ("line", "value", "kind"),
    [
        ("// Ann Lee - {}", "ann@leeds-mill.net", "EMAIL"),
        ("<{}>", "Ann.Lee@Maths.Uni-Nord.Fr", "EMAIL"),
        ('"Ann Lee\\n{}"', "ann@mill.org", "EMAIL"),
        ("WRITE TO {}", "ANN@MILL.DE", "EMAIL"),
        ("https://mill.org/join?email={}", "ann@mill.de", "EMAIL"),
        ('{{"credit_card": {}}}', NUMBER, "CARD"),
        ('phone = "{}"', "415-555-0132", "PHONE"),
        ("Send it to {}.", "+34 612 345 678", "PHONE"),
        ("Ann Lee, {}", "+420 601 123 456", "PHONE"),
        ("Tel. {}", "+48 601 234 000", "PHONE"),
        ("Ring {}.", "+1 415 555 0132", "PHONE"),
        ("run(token={})", RANDOM, "SECRET"),
        ("'x-api-key' => '{}',", RANDOM, "SECRET"),
        ('secretAccessKey := "{}"', f"{RANDOM}/{RANDOM}", "SECRET"),
        ("INFO:root:token={}", RANDOM, "SECRET"),
        ("PASSWORD={}", "mypassword123", "SECRET"),
        (f'"{KEY_START}{{}}{KEY_END}"', f"\\n{RANDOM * 3}\\n", "SECRET"),
    ],
)
def test_private_data_in_code_is_masked(line, value, kind):
    assert mask(line.format(value))[0] == line.format(f"MASKED_{kind}")


def test_made_up_private_data_is_found():
    shares = shares_found(100)
    assert shares.pop("assigned key") >= 0.99
    assert set(shares.values()) == {1}


def test_the_benchmark_counts_changed_files(tmp_path):
    (tmp_path / "a.py").write_text("# ann@mill.org, bob@mill.org\n")
    (tmp_path / "b.c").write_text("int main() {}\n")
    found = changes_in_code(tmp_path, 1, show=False)
    assert (found["files"], found["files changed"], found["masked"]) == (2, {"email": 1, "any": 1}, {"email": 2})
