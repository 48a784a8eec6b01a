idist_launcher_library(membership SOURCES coordinator.cpp member.cpp roster.cpp)
idist_launcher_library(net USES membership
  SOURCES address.cpp channel.cpp codec.cpp hub.cpp listener.cpp port.cpp search.cpp session.cpp uplink.cpp)
idist_launcher_library(store
  SOURCES client.cpp http_store.cpp key_store.cpp pmi_protocol.cpp pmi_server.cpp request.cpp server.cpp)
