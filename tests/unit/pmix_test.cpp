#include <catch2/catch_test_macros.hpp>

#include "launcher/pmix/installation.hpp"
#include "launcher/pmix/messages.hpp"

using namespace idistrun;
using namespace std::string_literals;

TEST_CASE("a PMIx greeting gives its rank once it is whole, and only in our namespace") {
  using State = pmix::Greeting::State;
  const std::string bytes = std::string(16, '\xff') + "native\0\0\0\0\x08"s + "userlist\0job\0\0\0\x01\x02"s;
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK(pmix::read_greeting(bytes.substr(0, size), "job").state == State::partial);
  }
  const pmix::Greeting greeting = pmix::read_greeting(bytes + "4.2.2", "job");
  CHECK(greeting.rank == 258);
  CHECK(bytes.substr(greeting.credential_offset, pmix::credential_size) == "userlist");
  CHECK(pmix::read_greeting(bytes, "jot").state == State::junk);
}

TEST_CASE("the helper loads the libpmix that the client has, after what that needs") {
  using Paths = std::vector<std::string>;
  const auto libraries_among = [](const Paths& mapped) {
    std::string maps = "7f00-7f01 rw-p 00000000 00:00 0 [heap]\n";
    for (const std::string& path : mapped) maps += "7f00-7f01 r--p 00000000 fe:00 17    " + path + "\n";
    return pmix::installation_in(maps, "").libraries;
  };
  CHECK(libraries_among({"/a b/libpmix.so.2", "/a b/libpmix.so.2", "/z/libhwloc.so.15", "/a/libopen-pal.so.80"}) ==
        Paths{"/z/libhwloc.so.15", "/a b/libpmix.so.2"});
  CHECK(libraries_among({"/a/libopen-pal.so.40", "/a/mca_pmix_pmix3x.so"}) == Paths{"/a/mca_pmix_pmix3x.so"});
  CHECK(libraries_among({"/a/libopen-pal.so.40"}) == Paths{"/a/libopen-pal.so.40"});
  CHECK(libraries_among({"/a/libevent.so", "/a/libc.so.6"}).empty());
}

TEST_CASE("the helper has the client's settings, and not its place in the job") {
  const auto variables = pmix::installation_in("0 /moved/mca_pmix_pmix3x.so",
                                               "PMIX_NAMESPACE=job\0PMIX_RANK=1\0LD_LIBRARY_PATH=/a=b\0"
                                               "OPAL_PREFIX=/moved\0PMIX_MCA_psec=none\0"s)
                             .environment;
  CHECK_FALSE(variables.contains("PMIX_RANK"));
  CHECK(variables.at("LD_LIBRARY_PATH") == "/a=b");
  CHECK(variables.at("PMIX_INSTALL_PREFIX") == "/moved");
  CHECK(variables.at("PMIX_MCA_psec") == "native");
}
