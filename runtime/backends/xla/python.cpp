#include "runtime/backends/xla/python.hpp"

#include <idist/error.hpp>
#include <mutex>

namespace idist::detail::xla {
namespace {

void require_success(const PyStatus& status) {
  if (!PyStatus_Exception(status)) return;
  throw Error(std::string(IDIST_PYTHON " cannot be embedded: ") + (status.err_msg ? status.err_msg : "it exited"));
}

// The locale, the signals and the streams stay the program's. Python's variables are ignored, since they are meant for
// other interpreters, and through PYTHONPATH the launcher would take this process for a Python worker.
void start_interpreter() {
  if (Py_IsInitialized()) return;
  PyPreConfig early;
  PyPreConfig_InitIsolatedConfig(&early);
  early.utf8_mode = 1;
  require_success(Py_PreInitialize(&early));

  PyConfig config;
  PyConfig_InitIsolatedConfig(&config);
  const std::unique_ptr<PyConfig, decltype(&PyConfig_Clear)> cleared(&config, PyConfig_Clear);
  config.isolated = 0;
  config.user_site_directory = 1;
  config.buffered_stdio = 0;
  require_success(PyConfig_SetBytesString(&config, &config.program_name, IDIST_PYTHON));
  require_success(Py_InitializeFromConfig(&config));
  PyEval_SaveThread();
}

}  // namespace

Python::Python() {
  static std::once_flag once;
  std::call_once(once, start_interpreter);
  state_ = PyGILState_Ensure();
}

std::string Python::text_of(const Object& object) const {
  const Object text(PyObject_Str(object.get()), Py_DecRef);
  const char* bytes = text ? PyUnicode_AsUTF8(text.get()) : nullptr;
  PyErr_Clear();
  return bytes ? bytes : "";
}

Python::Object Python::checked(PyObject* result) const {
  if (result) return {result, Py_DecRef};
  PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_DecRef(type);
  Py_DecRef(traceback);
  const Object exception(value, Py_DecRef);
  throw Error(Py_TYPE(value)->tp_name + (": " + text_of(exception)));
}

}  // namespace idist::detail::xla
