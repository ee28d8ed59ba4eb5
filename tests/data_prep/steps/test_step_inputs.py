import os
import shutil
import sqlite3
import tempfile
import threading
from pathlib import Path

import pyarrow.parquet
import pytest

from data_prep.parts.step_inputs import config_for_build, step_definition, submitted_settings
from data_prep.read.documents import Document
from midtrain_common.errors import MidtrainError
from midtrain_common.files import file_digest
from recipes.schema.steps.custom import Python
from recipes.schema.steps.filters import Quality, Unsafe
from tests.data_prep.applying import apply_step

SOURCE = Path("work/data/web")


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(name, text):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.table({"word": [text]}), path)
    elif path.suffix == ".db":
        path.unlink(missing_ok=True)
        with sqlite3.connect(path) as database:
            database.executescript(f"create table t as select '{text}'")
    else:
        path.write_text(f"WORD = {text!r}" if path.suffix == ".py" else text)


def step_with(body, head="", file="code/steps.py", **options):
    Path(file).parent.mkdir(exist_ok=True)
    lines = ["import importlib, os, sys", "from pathlib import Path", head, "def step(text, fields, **options):"]
    Path(file).write_text("\n".join([*lines, f"    {body}"]))
    return Python(file=file, function="step", options=options)


def run_task(config):
    return list(apply_step([Document("0", "line 1", "text", {})], config))


def run(step):
    """The text that the step gives, and its key, which running it must not change."""
    before = step_definition(step, SOURCE)
    [document] = run_task(config_for_build(step, SOURCE))
    assert step_definition(step, SOURCE) == before
    return document.text, before


@pytest.mark.parametrize(
    ("name", "head", "body", "options"),
    [
        ("code/helper.py", "import helper", "return helper.WORD", {}),
        ("code/kit/inner/words.py", "", "from kit.inner import words; return words.WORD", {}),
        ("lib/helper.py", "sys.path.insert(0, 'lib')", "return importlib.import_module('hel' + 'per').WORD", {}),
        ("far.py", "import runpy", "return runpy.run_path('f' + 'ar.py')['WORD']", {}),
        ("list.txt", "", "return open(options['name']).read()", {"name": "list.txt"}),
        ("list.txt", "", "with open('list' + '.txt', 'a+') as file: return file.seek(0) or file.read()", {}),
        ("list.txt", "open('list' + '.txt', 'a').close()", "return open('list' + '.txt').read()", {}),
        (
            "list.txt",
            "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)\nPOOL.submit(int)",
            "with POOL: return POOL.submit(Path('list' + '.txt').read_text).result()",
            {},
        ),
        (
            "lists/en.txt",
            "import tempfile\ntempfile.TemporaryFile(dir='lists').close()",
            "return open('lists/en' + '.txt').read()",
            {},
        ),
        (
            "lists/en.txt",
            "import filelock",
            "with filelock.FileLock('lists/lock'): return open('lists/en' + '.txt').read()",
            {},
        ),
        ("code/en.txt", "WORD = Path(__file__).with_name('e' + 'n.txt').read_text()", "return WORD", {}),
        ("../outside/en.txt", "", "return ''.join(one.read_text() for one in Path('../outside').glob('*'))", {}),
        ("list.txt", "import subprocess", "return subprocess.check_output(['cat', 'list' + '.txt'], text=True)", {}),
        (
            "list.db",
            "import sqlite3",
            "return sqlite3.connect('list' + '.db').execute('select * from t').fetchone()[0]",
            {},
        ),
        (
            "tables/en.parquet",
            "import pyarrow.parquet as pq",
            "return str(pq.ParquetFile(options['folders'][0] + '/en.parquet').read()[0][0])",
            {"folders": ["tables"]},
        ),
        (
            "code/tables/en.parquet",
            "import pyarrow.parquet as pq",
            "return str(pq.read_table(Path(__file__).parent / 'tables' / 'en.parquet')[0][0])",
            {},
        ),
        (
            "tables/en.txt",
            "import pyarrow",
            "return pyarrow.OSFile(f'tables/{options[\"language\"]}.txt').read().decode()",
            {"language": "en"},
        ),
    ],
)
def test_a_change_to_what_a_step_imports_or_reads_changes_its_key(name, head, body, options):
    step = step_with(body, head, **options)
    keys = []
    for word in ("one", "one", "two", "six", "one"):
        write(name, word)
        write(f"unrelated-{len(keys)}.txt", word)
        text, key = run(step)
        assert text == word
        keys.append(key)
    assert keys[0] == keys[1] == keys[4] != keys[2] != keys[3] != keys[0]


@pytest.mark.parametrize(
    ("name", "head", "body"),
    [
        ("lists/new.txt", "", "return str(os.listdir('lists'))"),
        ("lists/deep/new.txt", "", "return str(list(os.walk('lists')))"),
        ("extra.txt", "", "return str(Path('extra.txt').exists())"),
        ("code/extra.py", "try:\n    import extra\nexcept ImportError:\n    extra = None", "return str(bool(extra))"),
    ],
)
def test_a_file_that_appears_is_a_change(name, head, body):
    write("lists/deep/old.txt", "")
    before = run(step := step_with(body, head))
    write(name, "")
    after = run(step)
    assert after[0] != before[0] and after[1] != before[1]


ARROW = "import pyarrow as pa, pyarrow.dataset as ds, pyarrow.parquet as pq\nLANGUAGE = 'en'"
SQL_WORD = "database.execute('select * from t').fetchone()[0]"


@pytest.mark.parametrize(
    ("name", "head", "body"),
    [
        ("lists/en.txt", ARROW, "return pa.OSFile(mode='r', path=f'lists/{LANGUAGE}.txt').read().decode()"),
        (
            "lists/en.txt",
            ARROW,
            "return pa.OSFile(**{'path': os.path.join('lists', LANGUAGE + '.txt')}).read().decode()",
        ),
        ("lists/en.txt", ARROW, "return pa.OSFile(mode='r', path=f'lists/{min([LANGUAGE])}.txt').read().decode()"),
        ("lists/en.txt", ARROW, "return next(map(pa.OSFile, [f'lists/{LANGUAGE}.txt'])).read().decode()"),
        (
            "lists/en.txt",
            f"{ARROW}\ndef path_for(language): return os.sep.join(['lists', language + '.txt'])",
            "return pa.memory_map(mode='r', path=path_for('en')).read().decode()",
        ),
        (
            "lists/en.txt",
            f"{ARROW}\ndef read(source): return pa.input_stream(source).read().decode()",
            "return read(pa.py_buffer(b'')) + read(f'lists/{LANGUAGE}.txt')",
        ),
        ("lists/en.parquet", ARROW, "return str(ds.dataset('lists').to_table()[0][0])"),
        ("lists/en.parquet", ARROW, "return str(ds.dataset([f'lists/{n}.parquet' for n in [LANGUAGE]]).head(1)[0][0])"),
        (
            "lists/en.db",
            "import sqlite3\ndatabase = sqlite3.connect(':memory:')",
            f"database.execute('attach %r as other' % '/'.join(['lists', 'en.db'])); return {SQL_WORD}",
        ),
        (
            "lists/en.txt",
            f"{ARROW}\nFILE = pa.OSFile(mode='r', path=min(['lists/' + LANGUAGE + '.txt']))",
            "return FILE.read().decode()",
        ),
    ],
)
def test_a_file_that_compiled_code_opens_is_an_input(name, head, body):
    step = step_with(body, head)
    write(name, "one")
    first = run(step)
    write("unrelated.txt", "")
    assert run(step) == first
    write(name, "two")
    assert step_definition(step, SOURCE) != first[1]
    assert (first[0], run(step)[0]) == ("one", "two")


@pytest.mark.parametrize("body", ["return open(PATH).read()", "return pyarrow.OSFile(PATH).read().decode()"])
def test_a_file_on_the_ram_disk_is_an_input(body):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        step = step_with(body, f"import pyarrow\nPATH = '{folder}/en' + '.txt'")
        write(f"{folder}/en.txt", "one")
        _, key = run(step)
        write(f"{folder}/en.txt", "two")
        assert step_definition(step, SOURCE) != key


def test_what_another_thread_of_the_process_reads_is_no_input(monkeypatch):
    write("other.txt", "one")
    is_in_call = threading.Event()
    reader = threading.Thread(target=lambda: is_in_call.wait() and Path("other.txt").read_text(), daemon=True)
    reader.start()
    monkeypatch.setattr("sys.let_read", lambda: is_in_call.set() or reader.join(), raising=False)
    _, key = run(step := step_with("return sys.let_read() or True"))
    write("other.txt", "two")
    assert step_definition(step, SOURCE) == key


def test_a_folder_that_a_library_adds_a_file_to_keeps_its_inputs():
    write("lists/en.txt", "one")
    write("template/index", "")
    head = "import pyarrow.fs\npyarrow.fs.copy_files('template', 'lists')"
    step = step_with("return open('lists/en' + '.txt').read()", head)
    first = run(step)
    assert run(step) == first and Path("lists/index").exists()
    write("lists/en.txt", "two")
    assert step_definition(step, SOURCE) != first[1]


def test_a_string_of_the_document_is_no_folder():
    write("text/notes.txt", "one")
    write("wiki/en/notes.txt", "one")
    step = step_with("return str([pyarrow.scalar(text), pyarrow.scalar(fields['page'])])", "import pyarrow")
    key = step_definition(step, SOURCE)
    list(apply_step([Document("0", "line 1", "text", {"page": "wiki/en"})], config_for_build(step, SOURCE)))
    write("text/notes.txt", "two")
    write("wiki/en/notes.txt", "two")
    assert step_definition(step, SOURCE) == key


@pytest.mark.parametrize(
    ("name", "head", "body"),
    [
        (
            "cache.parquet",
            ARROW,
            "pq.read_table('cache.parquet'); pq.write_table(pa.table({'n': [N]}), 'cache.parquet')",
        ),
        ("cache.txt", ARROW, "pa.OSFile('cache' + '.txt', 'wb').write(b'%d' % N)"),
        ("cache.txt", "FILE = open('cache.txt', 'r+b', 0)", "FILE.write(b'%d' % N)"),
        ("cache.txt", "FILE = open('cache.txt', 'a+')", "FILE.write(str(N))"),
        ("cache.txt", "open('cache.txt', 'a').close()", "with open('cache.txt', 'a') as file: file.write(str(N))"),
        ("cache.txt", "", "with open('cache.txt', 'a+') as file: file.write(str(N))"),
        (
            "cache.txt",
            "import numpy\nCACHE = numpy.memmap('cache.txt', mode='r+')",
            "CACHE[0] = N % 256; CACHE.flush()",
        ),
        (
            "cache.db",
            "import sqlite3\ndatabase = sqlite3.connect('cache.db')",
            "database.execute('insert into t values (?)', [N]); database.commit()",
        ),
    ],
)
def test_a_cache_that_exists_and_is_updated_is_no_input(name, head, body):
    write(name, "old")
    step = step_with(f"{body}; return True", f"import time\nN = time.time_ns()\n{head}")
    assert run(step) == run(step)


def test_a_cache_that_is_written_after_the_last_document_is_no_input(monkeypatch):
    exit_functions = []
    monkeypatch.setattr("atexit.register", exit_functions.append)
    head = """
import atexit
COUNT = int(Path('cache.txt').read_text()) if Path('cache.txt').exists() else 0
atexit.register(lambda: Path('cache.txt').write_text(str(COUNT + 1)))
"""
    step = step_with("return True", head)
    _, key = run(step)
    exit_functions.pop()()
    assert Path("cache.txt").read_text() == "1" and step_definition(step, SOURCE) == key


def test_a_log_that_grows_while_another_task_starts_is_no_change(monkeypatch):
    write("log.txt", "old")
    step = step_with("return True", "with open('log.txt', 'a') as log: log.write('new')\nsys.meanwhile.pop()()")
    monkeypatch.setattr("sys.meanwhile", [int, lambda: run_task(config)], raising=False)
    config = config_for_build(step, SOURCE)
    run_task(config)
    assert Path("log.txt").read_text() == "oldnewnew"


def test_a_finished_step_records_nothing_of_another_source_s_step():
    run(step_with("return True", file="a/steps.py"))
    records = set(SOURCE.rglob("*.json"))
    writer = step_with("pa.OSFile('log.txt', 'wb').write(b'one'); return True", ARROW, file="b/steps.py")
    list(apply_step([Document("0", "line 1", "text", {})], config_for_build(writer, SOURCE.with_name("other"))))
    assert set(SOURCE.rglob("*.json")) == records


def test_a_link_that_leads_elsewhere_is_a_change():
    step = step_with("return Path('current', 'words.txt').resolve().read_text()")
    results = []
    for version in ("one", "two", "one"):
        write(f"lists/{version}/words.txt", version)
        Path("current").unlink(missing_ok=True)
        Path("current").symlink_to(f"lists/{version}")
        results.append(run(step))
    assert results[0] == results[2] and results[0][1] != results[1][1]


def test_a_step_may_answer_with_a_numpy_boolean():
    assert run(step_with("return numpy.float32(2) > 1", "import numpy"))[0] == "text"


def test_what_a_step_writes_is_no_input():
    head = """
import tempfile
def remember():
    count = int(Path('code/count').read_text()) if Path('code/count').exists() else 0
    Path('code/count').write_text(str(count + 1))
    os.makedirs('code/logs', exist_ok=True)
    with open('code/logs/log', 'a') as log, tempfile.TemporaryDirectory() as folder:
        Path(folder, 'scratch').write_text(str(os.listdir('code')))
        print(Path(folder, 'scratch').read_text(), file=log)
"""
    step = step_with("return remember() or True", head)
    assert run(step) == run(step) and Path("code/count").read_text() == "2"


def test_an_upgraded_package_is_a_change(tmp_path, monkeypatch):
    write(packages := tmp_path / "site-packages/wordlist.py", "one")
    write(record := packages.with_name("wordlist-1.0.dist-info") / "RECORD", "wordlist.py,,")
    monkeypatch.syspath_prepend(packages.parent)
    _, key = run(step := step_with("return wordlist.WORD", "import wordlist"))
    record.parent.rename(packages.with_name("wordlist-2.0.dist-info"))
    assert step_definition(step, SOURCE) != key


def test_two_steps_each_get_their_own_helper():
    steps = [step_with("import helper; return text + helper.WORD", file=f"{name}/steps.py") for name in "ab"]
    write("a/helper.py", " a")
    write("b/helper.py", " b")
    items = [Document(text, "line 1", text, {}) for text in "12"]
    for step in steps:
        items = apply_step(items, step)
    assert [item.text for item in items] == ["1 a b", "2 a b"]


def test_a_change_between_two_tasks_stops_the_build():
    write("list.txt", "one")
    step = config_for_build(step_with("return open('list.txt').read()"), SOURCE)
    list(apply_step([document := Document("0", "line 1", "text", {})], step))
    write("list.txt", "two")
    with pytest.raises(MidtrainError, match=r"^list.txt changed while"):
        list(apply_step([document], step))


def test_a_copied_project_answers_for_its_own_files(tmp_path, monkeypatch):
    write("code/helper.py", "one")
    _, key = run(step := step_with("return helper.WORD", "import helper"))
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))
    assert step_definition(step, SOURCE) == key
    write("code/helper.py", "two")
    assert step_definition(step, SOURCE) != key


def test_a_self_contained_function_is_defined_by_its_file_alone():
    Path("steps.py").write_text("import re\ndef step(text, fields):\n    return re.sub('x', 's', text)")
    key = ["python", {"function": "step", "options": {}}, [file_digest(Path("steps.py"))]]
    assert run(Python(file="steps.py", function="step")) == ("test", key)


def test_a_submitted_step_runs_the_code_as_it_was_and_has_the_same_key():
    write("code/kit/words.py", "one")
    Path("code/kit/__init__.py").write_text("from . import words")
    write("code/ending.txt", "!")
    step = step_with("return kit.words.WORD + Path(__file__).with_name('ending.txt').read_text()", "import kit")
    submitted = step.model_copy(update=submitted_settings(step, Path("work/fetched")))
    first = run(submitted)
    assert first == run(step) and first[0] == "one!"
    write("code/kit/words.py", "two")
    assert run(submitted) == first and step_definition(step, SOURCE) != first[1]


def test_a_submitted_step_reads_a_copy_of_its_list_and_has_the_same_key():
    write("words.txt", "one")
    step = Unsafe(words="words.txt")
    key = step_definition(step, SOURCE)
    submitted = step.model_copy(update=submitted_settings(step, Path("work/fetched")))
    write("words.txt", "two")
    assert step_definition(submitted, SOURCE) == key != step_definition(step, SOURCE)


@pytest.mark.parametrize("has_records", [True, False])
def test_a_change_to_a_local_model_changes_the_key(has_records):
    write("model/model.safetensors", "one")
    step = Quality(model="model")
    write(SOURCE / "parts-0/tasks.json", "{}")
    if has_records:
        config_for_build(step, SOURCE)
    assert (key := step_definition(step, SOURCE)) == ["quality", step.definition(), []]
    write("model/model.safetensors", "two")
    os.utime("model/model.safetensors", (0, 0 if has_records else Path(SOURCE).stat().st_mtime + 1))
    assert (changed := step_definition(step, SOURCE)) != key
    config_for_build(step, SOURCE)
    assert step_definition(step, SOURCE) == changed


def test_the_files_beside_an_open_database_are_no_inputs():
    database = sqlite3.connect("list.db")
    database.executescript("pragma journal_mode=wal; create table t as select 'one'")
    database.close()
    head = "import sqlite3\ndatabase = sqlite3.connect('list' + '.db')"
    run(step_with("return database.execute('select * from t').fetchone()[0]", head))
    records = "".join(path.read_text() for path in SOURCE.rglob("*.json"))
    assert "list.db" in records and "list.db-" not in records


def test_a_commit_that_is_only_in_a_databases_log_is_a_change():
    writer = sqlite3.connect("list.db")
    writer.executescript(
        "pragma journal_mode=wal; create table t as select 'one' as word; pragma wal_checkpoint(truncate)"
    )
    step = step_with(
        "return sqlite3.connect('list' + '.db').execute('select * from t').fetchone()[0]", "import sqlite3"
    )
    text, key = run(step)
    writer.executescript("update t set word = 'two'")
    new_text, new_key = run(step)
    writer.close()
    assert (text, new_text) == ("one", "two") and new_key != key
