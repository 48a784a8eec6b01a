// An exception that threads share is freed by the last that lets go of it. libstdc++ counts them in code that TSan has
// not instrumented, so TSan sees no order between one thread's reading and the other's freeing.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
extern "C" const char* __tsan_default_suppressions() {
  return "race:exception_ptr::_M_release\n"
         "race:__gxx_exception_cleanup\n"
         "race:__cxa_free_exception\n"
         "race:std::runtime_error::~runtime_error\n"
         "race:std::logic_error::~logic_error\n";
}
