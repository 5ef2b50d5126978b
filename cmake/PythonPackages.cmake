# Headers and tools come from the Python packages of the build environment; nothing is downloaded.

# Sets `result` to the first `path` that exists below an entry of sys.path, or stops the build and
# names the `package` that has it.
function(find_in_python_packages result path package)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import pathlib, sys; paths = (pathlib.Path(p, sys.argv[1]) for p in sys.path if p); print(next((p for p in paths if p.exists()), ''))"
      "${path}"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT found)
    message(FATAL_ERROR "${path} was not found by ${Python_EXECUTABLE}. Install ${package}. "
                        "With JAXCONV_CUDA=OFF, the build needs no NVIDIA package.")
  endif()
  set(${result} "${found}" PARENT_SCOPE)
endfunction()
