"""Which TensorFlow a build picks, and what an import says under another. Both are made up."""

import importlib.metadata
import json
import os
import pathlib
import shutil
import subprocess
import sys
import venv

import fusedopt
import packaging
import pytest
import setuptools
import tensorflow as tf
from fusedopt._compatibility import check_built_for, check_keras
from support import ROOT, run


def install(site, distribution, version, package):
    info = site / f"{distribution.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
    (info / "top_level.txt").write_text(package)
    (site / package).mkdir(exist_ok=True)
    (site / package / "__init__.py").write_text(f"__version__ = {version!r}")
    return info


def environment(folder, *tensorflows, pip=True):
    """Returns its interpreter and its site-packages."""
    venv.create(folder, symlinks=True)
    [site] = folder.glob("lib/*/site-packages")
    if pip:
        install(site, "pip", "1", "pip")
    for name in tensorflows:
        install(site, *name.split(), "tensorflow")
    return folder / "bin/python3", site


def choice(python, *also_on_path, **variables):
    """Returns what the build would build for, or why it stops."""
    code = (
        "import users_tensorflow; found = users_tensorflow.find();"
        "print(found and ' '.join([found.distribution, found.minor, found.environment['PYTHON']]))"
    )
    path = os.pathsep.join(str(x.parent) for x in (python, *also_on_path))
    result = subprocess.run(
        [python, "-c", code],
        cwd=ROOT / "scripts",
        env={"PATH": path, "PYTHONDONTWRITEBYTECODE": "1", **variables},
        capture_output=True,
        text=True,
    )
    return result.stderr if result.returncode else result.stdout.strip()


@pytest.mark.parametrize(
    ("installed", "found"),
    [
        (["tensorflow 2.22.1"], "tensorflow 2.22"),
        (["tensorflow-cpu 2.21.0"], "tensorflow-cpu 2.21"),
        (["tf-nightly 2.100.0.dev1"], "tf-nightly 2.100"),
        (["tensorflow-cpu 2.22.0", "tensorflow 2.22.0"], "tensorflow 2.22"),
    ],
)
def test_the_users_tensorflow_is_found_through_pips_isolation(installed, found, tmp_path):
    python, site = environment(tmp_path / "my env", *installed)
    pips = tmp_path / "pip-build-env-1"
    install(pips, "tensorflow", "2.99.0", "tensorflow")
    (pips / "sitecustomize.py").write_text(f"import sys; sys.path.remove({str(site)!r})")
    assert choice(python, PYTHONPATH=str(pips)) == f"{found} {python}"


def test_it_is_found_on_the_users_own_pythonpath(tmp_path):
    python, _ = environment(tmp_path / "empty")
    modules = install(tmp_path / "modules", "tensorflow-cpu", "2.21.0", "tensorflow").parent
    assert choice(python, PYTHONPATH=str(modules)) == f"tensorflow-cpu 2.21 {python}"


def test_an_empty_environment_does_not_borrow_anothers(tmp_path):
    other, _ = environment(tmp_path / "other", "tensorflow 2.15.0")
    assert choice(environment(tmp_path / "empty")[0], other) == "None"


def test_a_build_tools_own_environment_gives_way_to_the_active_one(tmp_path):
    active, _ = environment(tmp_path / "active", "tensorflow-cpu 2.21.0")
    own, _ = environment(tmp_path / "own", pip=False)
    assert choice(own, active) == f"tensorflow-cpu 2.21 {active}"


def test_an_interpreter_may_be_named(tmp_path):
    python, _ = environment(tmp_path / "here", "tensorflow 2.22.0")
    named, _ = environment(tmp_path / "named", "tensorflow 2.21.0")
    empty, _ = environment(tmp_path / "empty")
    assert choice(python, FUSEDOPT_PYTHON=str(named)) == f"tensorflow 2.21 {named}"
    assert "has no TensorFlow" in choice(python, FUSEDOPT_PYTHON=str(empty))
    assert "must name a Python" in choice(python, FUSEDOPT_PYTHON=str(tmp_path))


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        (["tensorflow 2.9.0"], "has tensorflow 2.9.0, but fusedopt needs 2.18 or later"),
        (["tensorflow 2.22.0", "tensorflow-cpu 2.21.0"], "Keep only one"),
    ],
)
def test_an_unusable_tensorflow_is_not_replaced(installed, message, tmp_path):
    assert message in choice(environment(tmp_path, *installed)[0])


def metadata(tmp_path, *tensorflows, **variables):
    """Returns the version and the requirements that a wheel would get."""
    python, site = environment(tmp_path / "env", *tensorflows)
    (site / "tools.pth").write_text(str(tmp_path / "tools"))
    (tmp_path / "tools").mkdir()
    for path in pathlib.Path(setuptools.__path__[0]).parent.glob("*"):
        if path.name.startswith(("setuptools", "_distutils")):
            (tmp_path / "tools" / path.name).symlink_to(path)
    run(python, "setup.py", "egg_info", f"--egg-base={tmp_path}", cwd=ROOT, **variables)
    found = importlib.metadata.Distribution.at(tmp_path / "fusedopt.egg-info")
    return found.version, found.requires


@pytest.mark.parametrize(
    ("installed", "pin", "tag", "required"),
    [
        (["tensorflow-cpu 2.20.0"], "", "", []),
        ([], "", "", ["tensorflow<=2.22.999,>=2.18"]),
        (["tensorflow-cpu 2.20.0"], "1", "tf2.20", ["tensorflow-cpu==2.20.*", "numpy<2.6"]),
    ],
)
def test_only_a_wheel_from_make_can_replace_a_tensorflow(installed, pin, tag, required, tmp_path):
    version, requires = metadata(tmp_path, *installed, PYTHONPATH="scripts", FUSEDOPT_PIN=pin)
    assert (version.partition("+")[2], requires) == (
        tag,
        ["keras>=3.12", "numpy", "packaging", *required],
    )


@pytest.mark.parametrize(("system", "name"), [("Darwin", "macOS"), ("Windows", "Windows")])
def test_another_system_is_refused_as_soon_as_pip_loads_the_backend(system, name):
    code = f"import platform; platform.system = lambda: {system!r}; import backend"
    result = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=ROOT / "scripts", capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.endswith(f"fusedopt supports only Linux, but this is {name}.\n")


def test_no_two_paths_differ_only_by_case():
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    paths = [
        *ROOT.glob("*"),
        *(x for top in ["tf_ops", "benchmarks"] for x in (ROOT / top).rglob("*")),
    ]
    names = {str(path.relative_to(ROOT)) for path in paths} | set(ignored)
    assert "BUILD" in names
    assert len({name.lower() for name in names}) == len(names)


PIP = "-m pip install --force-reinstall --no-deps --no-cache-dir"


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "1f"}}, "git+file:///a@1f"),
        ({"url": "file:///a;b", "dir_info": {}}, "'file:///a;b'"),
        ({"url": "file:///fusedopt.tar.gz", "archive_info": {}}, "file:///fusedopt.tar.gz"),
        ({"url": "file:///fusedopt.whl", "archive_info": {}}, ".  # in a clone of fusedopt"),
        (None, ".  # in a clone of fusedopt"),
    ],
)
def test_an_import_under_another_minor_names_both_and_the_command(origin, source, tmp_path):
    python, site = environment(tmp_path, "tensorflow 2.99.0")
    info = install(site, "fusedopt", "0.1.0", "fusedopt")
    if origin:
        (info / "direct_url.json").write_text(json.dumps(origin))
    for package in (fusedopt, packaging):
        shutil.copytree(package.__path__[0], site / package.__name__, dirs_exist_ok=True)
    result = subprocess.run([python, "-c", "import fusedopt"], capture_output=True, text=True)
    assert f"built for TensorFlow {tf.__version__}, but this is TensorFlow 2.99.0" in result.stderr
    assert result.stderr.endswith(f"  {python} {PIP} {source}\n")


def test_a_patch_release_fits_and_a_missing_library_is_named(tmp_path):
    library = tmp_path / "library.so"
    with pytest.raises(ImportError, match=r"library\.so has not been built\. Run:\n  \S"):
        check_built_for(library, "2.22.0")
    library.touch()
    library.with_name("built_for_tensorflow.txt").write_text("2.22.0\n")
    check_built_for(library, "2.22.3-rc1")
    with pytest.raises(ImportError, match=r"this is TensorFlow 2\.2\.0"):
        check_built_for(library, "2.2.0")


def test_a_keras_that_is_too_old_is_named_with_the_cure():
    for version in ["3.12.0", "3.100.1.dev2", "4.0.0"]:
        check_keras(version)
    for version in ["3.9.2", "3.11.3", "2.15.0"]:
        with pytest.raises(ImportError, match=f"Keras {version}. Run:\n.*install 'keras>=3.12'"):
            check_keras(version)
