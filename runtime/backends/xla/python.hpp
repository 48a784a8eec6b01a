// The embedded interpreter. It starts at the first call and is never finalized. Between calls no thread holds its lock,
// which autograd's threads also take once torch has been imported.
#pragma once

#include <Python.h>

#include <memory>
#include <string>

namespace idist::detail::xla {

// Holds the interpreter's lock. An Object must not outlive the Python that returned it.
class Python {
 public:
  using Object = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

  Python();
  Python(const Python&) = delete;
  Python& operator=(const Python&) = delete;
  ~Python() { PyGILState_Release(state_); }

  // These throw Error in place of a Python exception. `format` is as for Py_BuildValue.
  Object import(const char* module) const { return checked(PyImport_ImportModule(module)); }
  template <class... Arguments>
  Object call(const char* module, const char* function, const char* format = nullptr, Arguments... arguments) const {
    return checked(PyObject_CallMethod(import(module).get(), function, format, arguments...));
  }
  std::string text_of(const Object& object) const;

 private:
  Object checked(PyObject* result) const;

  PyGILState_STATE state_;
};

}  // namespace idist::detail::xla
