idist_launcher_library(membership
  SOURCES attendance.cpp coordinator.cpp coordinator_generations.cpp council_election.cpp death_watch.cpp link.cpp
          mandate.cpp member.cpp participant.cpp participant_recruiting.cpp registry_election.cpp roster.cpp)
idist_launcher_library(net USES membership
  SOURCES address.cpp channel.cpp codec.cpp dial.cpp lines.cpp listener.cpp port.cpp search.cpp session.cpp
          key_file.cpp socket_owner.cpp store_gate.cpp switchboard.cpp)
idist_launcher_library(store
  SOURCES client.cpp http_store.cpp key_store.cpp pmi_protocol.cpp pmi_server.cpp request.cpp server.cpp)
idist_launcher_library(registry SOURCES blocking.cpp connection.cpp etcd.cpp http_client.cpp shared_file.cpp)
target_link_libraries(idist_registry PRIVATE ${IDIST_MBEDTLS} ${IDIST_MBEDX509} ${IDIST_MBEDCRYPTO})
