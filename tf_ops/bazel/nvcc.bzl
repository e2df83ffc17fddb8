"""Compiles CUDA source with plain nvcc."""

load("@cuda//:toolkit.bzl", "ARCHITECTURES", "NVCC", "VERSION")

_COMMAND = """
kept=$$(mktemp -d) && trap 'rm -r "$$kept"' EXIT
'{nvcc}' --options-file $(location {options}) {flags} -I. -c $(location {src}) \\
  --keep --keep-dir "$$kept" --resource-usage -o $(location {name}.pic.o) 2> $(location {name}.txt) ||
  {{ cat $(location {name}.txt) >&2; exit 1; }}
cat "$$kept"/*.ptx > $(location {name}.ptx) # {version}
"""

def if_cuda(items):
    """Returns `items` if ./configure.sh turned CUDA on, and otherwise nothing."""
    return items if NVCC else []

def cuda_library(name, units, hdrs, includes, options, deps, **kwargs):
    """A cc_library of `units` and the CUDA runtime. Without CUDA there is no such target.

    It holds machine code for each architecture, and PTX for the last, which the driver of a later
    GPU can compile. Its dependents get FUSEDOPT_CUDA, a text that says so. Beside it lie, for the
    tests, each unit's .ptx with every architecture's PTX and its .txt with ptxas's report.

    Args:
        name: The target's name.
        units: By its name, each translation unit's files, the .cu first, and its flags.
        hdrs: The public headers, which must not need CUDA's.
        includes: The other files that any unit may include.
        options: A file of nvcc's options.
        deps: What it links to.
        **kwargs: Passed on to the cc_library.
    """
    if not NVCC:
        return
    targets = ["-gencode=arch=compute_{0},code=sm_{0}".format(number) for number in ARCHITECTURES]
    targets.append("-gencode=arch=compute_{0},code=compute_{0}".format(ARCHITECTURES[-1]))
    for unit, (files, flags) in units.items():
        native.genrule(
            name = unit + "_object",
            srcs = files + [options] + hdrs + includes,
            outs = [unit + ".pic.o", unit + ".ptx", unit + ".txt"],
            # The comment makes Bazel compile again after the toolkit is upgraded in place.
            cmd = _COMMAND.format(
                nvcc = NVCC,
                options = options,
                flags = " ".join(targets + flags),
                src = files[0],
                name = unit,
                version = VERSION,
            ),
            message = "Compiling CUDA",
        )
    native.cc_library(
        name = name,
        srcs = [unit + ".pic.o" for unit in units],
        hdrs = hdrs,
        defines = ["FUSEDOPT_CUDA='\"{} for sm_{}\"'".format(VERSION, ", sm_".join(ARCHITECTURES))],
        linkstatic = True,
        deps = deps + ["@cuda//:runtime"],
        **kwargs
    )
