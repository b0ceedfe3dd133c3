/* Built with -static. Sends a request to a port of this machine. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **arguments) {
  static char request[] = "PUT /static HTTP/1.0\r\n\r\n";
  struct sockaddr_in server = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}};
  int connection = socket(AF_INET, SOCK_STREAM, 0);
  if (!connect(connection, (void *)&server, sizeof server) && write(connection, request, sizeof request - 1) > 0)
    read(connection, request, 1);
}
